# @package _global_
# The lowest noise level at which `inversion` finds no leak, and its cost in accuracy.
# A sweep, with or without -m.
defaults:
  - protection
  - _self_
  - override /defense: noise

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense.noise.sigma: 0.03,0.1,0.3,1.0,3.0
