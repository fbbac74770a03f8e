# @package _global_
# Two intertwined basins, from short trajectories that hardly ever reach either attractor.
defaults:
  - override /task: basins
  - override /data: duffing

name: basins_duffing
data: { runs: 1000, steps: 10, dt: 0.25 }
