# @package _global_
# The mGAN-AI paper's faces scenario, for any attack.
# It has 10 clients of 20 images. No test set remains, so accuracy is not reported.
defaults:
  - override /dataset: att
  - override /model: mgan_cnn_deep

dataset:
  test_per_subject: 0
fl:
  rounds: 150
  lr: 0.002
  batch_size: 10
