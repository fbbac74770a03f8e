# @package _global_
# The same configuration. Nine initial conditions lie on the separatrix, a third invariant set.
defaults:
  - edmd_toggle
  - override /data: second_order

name: edmd_second_order
