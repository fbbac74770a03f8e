# Solved for inside the loss.
_target_: deepkoop.EDMDOperator
ridge: 1e-8
