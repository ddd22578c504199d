# FedAdam: the server applies Adam to the mean update, with bias correction, unlike Reddi et al.
defaults:
  - fedavg
  - _self_

server_optimizer: adam
server_lr: ${oc.select:dataset.suggested.server_lr,0.003}
