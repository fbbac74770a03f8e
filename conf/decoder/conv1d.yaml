# For fields on a line.
_target_: deepkoop.ConvolutionalDecoder
dimensions: 1
channels: [16, 32, 32]
activation: silu
