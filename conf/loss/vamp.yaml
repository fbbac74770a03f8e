# The negative VAMP-2 score, for stochastic systems.
_target_: deepkoop.losses.VAMPLoss
lag: 1
ridge: 1e-6
