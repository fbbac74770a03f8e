# Adam in the eigenbasis of the gradient's covariance (Vyas et al., 2024).
_target_: deepkoop.training.soap.SOAP
lr: 0.01
betas: [0.95, 0.99]
