# @package _global_
# GGL on faces with the paper's network, prior, loss and budget. On a CPU, the prior takes days and a face hours.
# To clip as the authors' code does, add: defense=clip defense.clip.per_layer=false
defaults:
  - override /dataset: celeba
  - override /attack: ggl
  - override /model: resnet18_cifar
  - override /prior: dcgan_paper

attack:
  layers: null
  relative: false
  refinement: {steps: 0}
  cma: {generations: 2222}
  adam: {steps: 2500}
