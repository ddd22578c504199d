# @package _global_
# The mGAN-AI paper's digits scenario, for any attack.
# It has 10 clients of 100 images, and the paper's four convolutions and learning rate.
defaults:
  - override /dataset: mnist_5k
  - override /model: mgan_cnn_deep

dataset:
  samples_per_client: 100
fl:
  rounds: 150
  lr: 0.002
  batch_size: 10
