# @package _global_
# The toggle switch under noise that grows with expression, and flips it between its two states.
defaults:
  - override /task: basins
  - override /data: equations

name: metastable_toggle
data:
  system:
    equations:
      x1: 1/(1 + abs(x2)**3.55) - 0.5*x1
      x2: 1/(1 + abs(x1)**3.53) - 0.5*x2
    diffusion:
      x1: 0.3*sqrt(0.2 + abs(x1))
      x2: 0.3*sqrt(0.2 + abs(x2))
  box: [[0, 2.5], [0, 2.5]]
  dt: 0.5
  runs: 200
  steps: 500
