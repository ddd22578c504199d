# @package _global_
# defense=poison_filter against a backdoor in a tiny language model, with no download.
defaults:
  - smoke_badnets
  - override /defense: poison_filter
