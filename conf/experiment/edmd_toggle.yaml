# @package _global_
# The stitching paper's global operator: one eigenvalue at 1 for each invariant set.
defaults:
  - override /data: toggle
  - override /dictionary: rbf

name: edmd_toggle
data: { grid: 9, steps: 999 }
dictionary: { centers: 30, width: 0.4, constant: false, state: false }
task: { ridge: 0.0 }
