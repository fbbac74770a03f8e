# Trains an encoder, an operator and a decoder. See docs/training.md.
defaults:
  - override /loss@_global_.loss: autoencoder
  - override /optimizer@_global_.optimizer: soap
  - override /scheduler@_global_.scheduler: cosine
  - override /trainer@_global_.trainer: default
  - override /logger@_global_.logger: tensorboard

_target_: deepkoop.tasks.train.run_task
name: train
latent_dim: null # By default that of the encoder or the operator, or 16.
delays: 0
horizon: null # Steps in a training window, and over which forecasts are scored.
batch_size: null # Windows in a batch, over all processes.
batches_per_epoch: 100
figure_interval: 10 # Epochs between the figures in TensorBoard.
