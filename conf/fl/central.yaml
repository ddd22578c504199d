# Centralized training on all clients' data, with one epoch per round.
defaults:
  - fedavg
  - _self_

central: true
clients_per_round: null
rounds: ${oc.select:dataset.suggested.epochs,30}
batch_size: ${oc.select:model.suggested.central_batch_size,16}
optimizer: adamw
lr: ${oc.select:model.suggested.central_lr,0.008}
weight_decay: ${oc.select:model.suggested.central_weight_decay,0.8}
max_grad_norm: 1.0
schedule: linear
warm_up: ${oc.select:model.suggested.central_warm_up,2}
eval_every: 6
