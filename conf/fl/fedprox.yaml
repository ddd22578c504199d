# FedProx: FedAvg with a proximal term, for non-IID clients.
defaults:
  - fedavg
  - _self_

proximal: 0.01
