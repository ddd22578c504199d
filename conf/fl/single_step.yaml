# The setting of the gradient inversion papers: each client sends the gradient of one image.
defaults:
  - fedavg
  - _self_

clients: 5
rounds: 1
samples_per_round: 1
batch_size: null
mode: eval
lr: 0.01
