# @package _global_
# Passive mGAN-AI under defense=dp, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: dp
