# For images.
_target_: deepkoop.ConvolutionalDecoder
dimensions: 2
channels: [16, 32, 32]
activation: silu
