# @package _global_
# The matching paper's pair, by a shared encoder and one point correspondence. The map is not
# refined, so its error is the encoder's own.
defaults:
  - override /task: match
  - override /data: van_der_pol
  - override /target: log
  - override /learn: principal

name: match_van_der_pol
task: { pins: [[0.24, -0.18]], polish: false, relative_error: true }
