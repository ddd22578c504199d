# @package _global_
# The benchmark's FedAvg: 10 clients with 600 digits each.
# Choose model=mlp or model=small_cnn.
defaults:
  - speed_many_clients
  - _self_

dataset: {samples_per_client: 600}
fl: {clients: 10, clients_per_round: null, batch_size: 50}
