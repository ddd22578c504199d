# @package _global_
# Linking of anonymous updates when labels do not identify clients.
# All clients have the same label distribution.
defaults:
  - override /dataset: mnist_5k
  - override /attack: mgan_ai_anonymous

dataset:
  partition: same_classes
  samples_per_client: 75  # the maximum for 5,000 digits; dataset=mnist allows more
