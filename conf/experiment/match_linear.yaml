# @package _global_
# The matching paper's Example 5: two saddles, matched by their generators and one point pair.
defaults:
  - override /task: match_equations
  - override /data: equations
  - override /target: equations

name: match_linear
data:
  system: { equations: { x1: x2, x2: x1 } }
  box: [[-2, 2], [-2, 2]]
  steps: 10
target:
  system: { equations: { y1: y1, y2: -y2 } }
task: { degree: 1, pins: [[1, 2, 3, -1]], truth: [x1 + x2, x1 - x2] }
