# @package _global_
# The privacy-utility trade-off of a defense.
# `inversion` attacks the first round of a federation that then continues training.
defaults:
  - override /attack: inversion
  - override /dataset: mnist_5k_iid
  - override /model: small_cnn

fl:
  clients: 20
  rounds: 150
  samples_per_round: 4
  lr: 0.1
  eval_every: null
attack:
  victims: 12  # with fewer, more verdicts are inconclusive
  steps: 100
