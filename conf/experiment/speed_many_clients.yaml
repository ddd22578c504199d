# @package _global_
# The benchmark's FedAvg: 100 of 1,000 clients per round, with 50 digits each.
# Choose model=mlp or model=small_cnn.
defaults:
  - override /attack: none
  - override /dataset: mnist
  - override /model: mlp
  - _self_

dataset: {partition: iid, samples_per_client: 50, victim_rotation: 0}
fl: {clients: 1000, clients_per_round: 100, rounds: 20, lr: 0.05, batch_size: 10, shuffle: false, eval_every: null}
