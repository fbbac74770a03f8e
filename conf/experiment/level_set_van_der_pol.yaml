# @package _global_
# The matching paper's Appendix B.3 and its Figure 10.
defaults:
  - override /task: level_set
  - override /data: van_der_pol

name: level_set_van_der_pol
data:
  system: { mu: 0.5 }
  box: [[-1.3, 1.3], [-1.3, 1.3]]
task: { through: [0.5, 0.0], grid: 200 }
