# FedSGD: one full-batch gradient step per round.
defaults:
  - fedavg
  - _self_

rounds: 200
batch_size: null
