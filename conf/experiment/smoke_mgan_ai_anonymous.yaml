# @package _global_
# Every step of anonymous mGAN-AI, in seconds.
defaults:
  - smoke_mgan_ai
  - override /attack: mgan_ai_anonymous
  - _self_

attack:
  linking:
    every: 1
    siamese: {shadow_clients: 2, shadow_rounds: 2, solver_steps: 5, steps: 10}
