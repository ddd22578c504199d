# @package _global_
# Every step of model inversion, in seconds.
defaults:
  - override /attack: model_inversion

fl: {clients: 4, rounds: 3}
attack: {samples: 64, steps: 20}
