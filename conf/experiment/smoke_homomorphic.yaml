# @package _global_
# Passive mGAN-AI under defense=homomorphic, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: homomorphic
