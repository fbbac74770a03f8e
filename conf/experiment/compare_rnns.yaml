# @package _global_
# Two recurrent networks of different sizes that learned one task. For another task, give
# target.input_count=1. The seeds fix the networks: with some others, an attractor's slowest
# eigenvalue is not resolved, and the comparison is undecided.
defaults:
  - override /task: compare
  - override /data: flip_flop
  - override /target: flip_flop

name: compare_rnns
data: { unit_count: 32, seed: 0 }
target: { seed: 0 }
