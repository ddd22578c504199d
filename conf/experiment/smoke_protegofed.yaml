# @package _global_
# defense=protegofed against a backdoor in a tiny language model, with no download.
# It shows only that the method runs: under an untrained model, the clean rows cluster as tightly as the poisoned ones.
defaults:
  - smoke_badnets
  - override /defense: protegofed

fl: {clients: 4, rounds: 0}
