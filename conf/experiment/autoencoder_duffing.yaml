# @package _global_
# A Koopman autoencoder with 25 latent states, on short trajectories in both Duffing basins.
defaults:
  - override /task: train
  - override /data: duffing
  - override /encoder: residual_mlp
  - override /decoder: residual_mlp
  - override /operator: linear

name: autoencoder_duffing
data: { dt: 0.25, runs: 1000, steps: 10 }
task: { latent_dim: 25 }
