# One CUDA device.
defaults:
  - auto
  - _self_

device: gpu
