# @package _global_
# Defaults of the speech datasets: a centrally trained recognizer. In a federation, each speaker is a client.
defaults:
  - _self_
  - override /model: conv_ctc
  - override /fl: central

dataset:
  max_recordings: 20  # per speaker; null: all
  withheld: 0.4  # the fraction of each speaker's recordings that is never trained on
  suggested:
    clients: 55
    epochs: ${oc.select:model.suggested.epochs,38}  # of fl=central. The keys below apply to a federation
    rounds: ${oc.select:model.suggested.rounds,900}
    clients_per_round: 2
    lr: ${oc.select:model.suggested.lr,1.0}
    server_lr: ${oc.select:model.suggested.server_lr,0.01}
    max_grad_norm: 1.0
    schedule: linear
    warm_up: ${oc.select:model.suggested.warm_up,40}
    eval_every: 100
