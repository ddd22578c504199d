# The CPU, even if a GPU is available.
defaults:
  - auto
  - _self_

device: cpu
