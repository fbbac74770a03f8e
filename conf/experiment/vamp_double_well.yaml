# @package _global_
# A VAMP network on a Langevin double well, whose slowest eigenvalue is -0.0568.
defaults:
  - override /task: train
  - override /data: equations
  - override /encoder: mlp
  - override /operator: least_squares
  - override /loss: vamp
  - override /optimizer: adamw
  - override /callbacks: early_stopping

name: vamp_double_well
data:
  system:
    equations: { x: x - x**3 }
    diffusion: 0.5
  box: [[-1.5, 1.5]]
  dt: 0.25
  runs: 100
  steps: 1000
encoder: { hidden: [32, 32], activation: tanh }
task: { latent_dim: 4 }
trainer: { max_epochs: 20 }
