# Lowers the learning rate when val/loss stalls.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.3
patience: 3
