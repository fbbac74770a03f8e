# For fields on a line.
_target_: deepkoop.ConvolutionalEncoder
dimensions: 1
channels: [16, 32, 32]
activation: silu
