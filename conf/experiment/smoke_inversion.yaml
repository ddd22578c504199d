# @package _global_
# Gradient inversion in seconds, on a small model.
defaults:
  - override /attack: inversion
  - override /model: mgan_cnn

fl:
  clients: 3
attack:
  steps: 60
