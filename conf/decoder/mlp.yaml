_target_: deepkoop.MLP
hidden: [64, 64, 64]
activation: silu # Or tanh, relu, gelu or elu.
