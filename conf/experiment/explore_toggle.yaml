# @package _global_
# Six noisy trajectories in one basin. Active learning finds the other, and then their boundary.
defaults:
  - override /task: explore
  - override /data: toggle

name: explore_toggle
data: { runs: 6, noise: 0.005, box: [[2, 4], [0, 1.5]] }
task: { box: [[0, 4], [0, 4]] }
