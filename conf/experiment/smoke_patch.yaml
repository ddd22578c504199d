# @package _global_
# A patch backdoor on the embedded digits under robust aggregation, in seconds.
defaults:
  - override /defense: median
  - override /attack: patch

fl: {clients: 5, rounds: 8, batch_size: 25, eval_every: null}
attack:
  rate: 0.25
