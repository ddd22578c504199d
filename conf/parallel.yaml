# @package _global_
# Shared by the hardware options that run a sweep's jobs in parallel on one machine.
defaults:
  - hardware/auto@hardware
  - _self_
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: ${workers:${hardware}}
    batch_size: 1
