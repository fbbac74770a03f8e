defaults: [submitit_slurm]
cpus_per_task: 2
gpus_per_node: null # For a GPU, set 1 and device=cuda; for several, also trainer=ddp.
mem_gb: 8
timeout_min: 120
setup:
  - export OMP_NUM_THREADS=${hydra.launcher.cpus_per_task}
