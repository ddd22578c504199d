# @package _global_
# Passive mGAN-AI on a victim who leaves after one round, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: dynamic_participation
  - _self_

defense:
  dynamic_participation: {probability: 1.0, leaves_after: 1}
