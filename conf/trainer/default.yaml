# Add any other argument of Lightning's Trainer with +trainer.NAME=VALUE.
_target_: lightning.pytorch.Trainer
max_epochs: 30
max_steps: -1
accelerator: null # By default that of `device`.
devices: 1
strategy: auto
precision: 32-true # Or bf16-mixed.
gradient_clip_val: 1.0
accumulate_grad_batches: 1
log_every_n_steps: 50
