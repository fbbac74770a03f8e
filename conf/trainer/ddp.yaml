# Data parallelism on one machine: the processes divide each batch.
defaults: [default, _self_]
devices: 2
strategy: ddp_spawn
