_target_: torch.optim.AdamW
lr: 0.005
betas: [0.9, 0.99]
weight_decay: 0.001
foreach: true
