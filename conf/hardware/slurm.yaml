# @package _global_
# Each job is a Slurm job, with or without -m. The output and cache directories must be shared by the nodes.
# Request resources under hydra.launcher: partition, account, gpus_per_node, mem_gb, array_parallelism.
defaults:
  - auto@hardware
  - _self_
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    nodes: ${hardware.nodes}
    tasks_per_node: ${hardware.processes}
    cpus_per_task: ${hardware.threads}
    timeout_min: 240
    max_num_timeout: 5  # how often a job that times out is requeued, to resume from its checkpoint
