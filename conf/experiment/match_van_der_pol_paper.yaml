# @package _global_
# The same pair by the paper's method: eight features, an operator for each system, and Theorem 3.
defaults:
  - match_van_der_pol
  - override /learn: full_spectrum

name: match_van_der_pol_paper
learn: { similarity: 100 }
task: { method: full_spectrum }
