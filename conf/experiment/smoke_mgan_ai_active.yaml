# @package _global_
# Every step of active mGAN-AI, in seconds.
defaults:
  - smoke_mgan_ai
  - override /attack: mgan_ai_active
