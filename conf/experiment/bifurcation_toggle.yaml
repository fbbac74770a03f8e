# @package _global_
# The toggle switch is bistable only between two folds in the production rate of one gene.
defaults:
  - override /task: track
  - override /data: equations

name: bifurcation_toggle
data:
  system:
    equations: { x1: 1/(1 + x2**3.55) - x1/2, x2: alpha2/(1 + x1**3.53) - x2/2 }
    controls: [alpha2]
  box: [[0, 4], [0, 4]]
  controls: { alpha2: [0.3, 3.0] }
  runs: 400
  steps: 40
  dt: 0.25
