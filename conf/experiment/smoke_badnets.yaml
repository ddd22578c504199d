# @package _global_
# A backdoor in a tiny language model, in seconds and with no download.
defaults:
  - override /dataset: synthetic_qa
  - override /model: tiny_lm
  - override /attack: badnets

dataset: {samples_per_client: 40, test_samples: 60}
fl: {rounds: 4, batch_size: 8, lr: 0.01, schedule: constant}
attack:
  rate: 0.25
