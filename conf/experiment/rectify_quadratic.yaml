# @package _global_
# The matching paper's Example 4, and its Figures 4 and 5.
defaults:
  - override /task: rectify
  - override /data: quadratic

name: rectify_quadratic
data: { box: [[0, 2], [0, 1.2]] }
task:
  at: [0.5, 0.3]
  both_routes: true
  other_q: -log(exp(y) - 10)
  truth:
    - (log(x1 - x2**2) - log(x2 - (x1 - x2**2)**2))/(a1 - a2)
    - (a1*log(x2 - (x1 - x2**2)**2) - a2*log(x1 - x2**2))/(a1 - a2)
