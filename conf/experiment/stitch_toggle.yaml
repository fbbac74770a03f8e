# @package _global_
# The stitching paper's section V: 30 Gaussians for each basin, in one 60 x 60 operator.
defaults:
  - override /task: stitch
  - override /data: toggle
  - override /dictionary: rbf

name: stitch_toggle
data: { grid: 9, steps: 999 }
dictionary: { centers: 30, width: 0.4, constant: false, state: false }
task: { ridge: 0.0 }
