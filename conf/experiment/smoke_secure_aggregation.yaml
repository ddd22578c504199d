# @package _global_
# Passive mGAN-AI under defense=secure_aggregation, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: secure_aggregation
