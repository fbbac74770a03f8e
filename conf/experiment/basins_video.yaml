# @package _global_
# Two attractors and their basins, from 32 x 32 videos in which no frame shows the velocity.
defaults:
  - override /task: basins
  - override /data: observed

name: basins_video
