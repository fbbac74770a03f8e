# The matching paper's joint loss, for two systems that share the encoder.
_target_: deepkoop.losses.JointEDMDLoss
state: true
