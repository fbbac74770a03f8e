_target_: deepkoop.ResidualMLP
hidden: [64, 64, 64]
activation: silu
