# @package _global_
# Two latent states whose frequency depends on their amplitude (Lusch, Kutz and Brunton, 2018).
defaults:
  - override /task: train
  - override /data: equations
  - override /encoder: residual_mlp
  - override /decoder: residual_mlp
  - override /operator: state_dependent

name: continuous_spectrum_pendulum
data:
  system:
    equations: { angle: velocity, velocity: -sin(angle) }
  box: [[-2, 2], [-0.9, 0.9]] # Every initial condition swings, and none rotates.
  dt: 0.02
  runs: 5000
  steps: 50
