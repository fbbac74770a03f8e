_target_: torch.optim.Adam
lr: 0.005
betas: [0.9, 0.99]
foreach: true
