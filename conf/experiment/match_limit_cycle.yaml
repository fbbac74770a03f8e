# @package _global_
# Van der Pol's cycle, inside and out. One point correspondence off it fixes phase and amplitude.
defaults:
  - override /task: match
  - override /data: van_der_pol
  - override /target: conjugate

name: match_limit_cycle
data:
  system: { reverse: false }
  box: [[-2.5, 2.5], [-3, 3]]
  runs: 600
  steps: 30
target:
  system:
    mapping:
      y1: x1 + 0.25*sin(1.1*x2 + 0.3) + 0.15*tanh(x1 + 0.25*sin(1.1*x2 + 0.3))
      y2: x2 + 0.25*sin(1.1*x1 + 0.3) + 0.15*tanh(x2 + 0.25*sin(1.1*x1 + 0.3))
task: { pins: [[2.3, 0.0]] }
