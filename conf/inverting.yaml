# @package _global_
# Settings shared by all gradient inversion attacks. Each client sends one image's gradient through an untrained ResNet-18.
defaults:
  - override /model: resnet18
  - override /fl: single_step

attack:
  round: 1  # the round whose updates are inverted, counted from 1
  victims: null  # maximum number of updates to invert; null: all
  max_images: 32  # maximum number of images to reconstruct from one update
