# @package _global_
# One map over both wells and the boundary between them, from one point correspondence in each.
defaults:
  - override /task: match
  - override /data: duffing
  - override /target: conjugate

name: match_duffing
data: { box: [[-1.5, 1.5], [-1.5, 1.5]], runs: 400, steps: 60 }
target:
  system:
    mapping:
      y1: x + 0.25*sin(1.1*v + 0.3) + 0.15*tanh(x + 0.25*sin(1.1*v + 0.3))
      y2: v + 0.25*sin(1.1*x + 0.3) + 0.15*tanh(v + 0.25*sin(1.1*x + 0.3))
task: { pins: [[1.2, 0.2], [-0.8, 0.2]] }
