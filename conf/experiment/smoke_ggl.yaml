# @package _global_
# GGL by CMA-ES alone in seconds, on a small model and a linear prior.
defaults:
  - override /attack: ggl
  - override /model: mgan_cnn
  - override /prior: pca

fl:
  clients: 3
attack:
  prior: {components: 32}
  layers: null
  relative: false
  refinement: {steps: 0}
  cma: {generations: 40, population: 50, sigma: 0.5}
