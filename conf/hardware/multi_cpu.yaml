# @package _global_
# A sweep's jobs run in parallel on this machine's cores.
defaults:
  - /parallel
  - _self_

hardware:
  device: cpu
  workers: null  # concurrent jobs; null: the core count, divided by `processes` and by `threads` (or one)
