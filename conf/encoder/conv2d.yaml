# For images.
_target_: deepkoop.ConvolutionalEncoder
dimensions: 2
channels: [16, 32, 32]
activation: silu
