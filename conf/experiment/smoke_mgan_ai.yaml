# @package _global_
# Every step of passive mGAN-AI, in seconds.
fl:
  clients: 4
  rounds: 3
attack:
  rounds: 2
  samples: 64
  solver: {steps: 60, steps_for_others: 5, max_images: 30}
  gan: {steps: 60, warm_up: 2}
