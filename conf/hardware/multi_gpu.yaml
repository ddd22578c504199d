# @package _global_
# A sweep's jobs run in parallel on the GPUs in CUDA_VISIBLE_DEVICES, or on all GPUs if it is unset.
defaults:
  - /parallel
  - _self_

hardware:
  device: gpu
  jobs_per_gpu: 1  # small models leave most of a GPU idle, so raise this as far as memory allows
  workers: null  # concurrent jobs; null: the GPU count times `jobs_per_gpu`, divided by `processes`
