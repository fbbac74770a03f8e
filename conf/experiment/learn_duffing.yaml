# @package _global_
# A learned dictionary of 25 features, on which one operator forecasts both Duffing basins.
defaults:
  - override /data: duffing
  - override /learn: forecast

name: learn_duffing
data: { dt: 0.25, runs: 1000, steps: 10 }
task: { horizon: 10 }
