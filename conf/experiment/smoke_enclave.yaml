# @package _global_
# Passive mGAN-AI under defense=enclave, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: enclave
