# The weights of a Koopman autoencoder's terms.
_target_: deepkoop.losses.AutoencoderLoss
reconstruction: 1.0
prediction: 1.0
linearity: 1.0
consistency: 0.0
