# @package _global_
# Passive mGAN-AI under five stacked update defenses, in seconds.
defaults:
  - smoke_mgan_ai
  - override /defense: [soteria, clip, noise, sparsify, quantize]

defense:
  soteria: {max_images: 2}
