# @package _global_
# The matching paper's Examples 3 and 6, and its Figure 3: a polynomial map from 14 monomials.
defaults:
  - override /task: match_equations
  - override /data: quadratic
  - override /target: equations

name: match_quadratic
target:
  system:
    equations: { y1: a1*y1, y2: a2*y2 }
    parameters: { a1: "${data.system.a1}", a2: "${data.system.a2}" }
task:
  degree: 4
  pins: [[2, 2, -2, -2]]
  truth: [x1 - x2**2, x2 - (x1 - x2**2)**2]
