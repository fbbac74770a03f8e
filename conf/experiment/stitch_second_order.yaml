# @package _global_
# As stitch_toggle. The nine trajectories on the separatrix end on the saddle, and are in no block.
defaults:
  - stitch_toggle
  - override /data: second_order

name: stitch_second_order
