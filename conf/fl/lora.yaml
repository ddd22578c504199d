# Instruction tuning: clients train LoRA adapters with AdamW, and the server averages them by sample count.
defaults:
  - fedavg
  - _self_

clients: 5
rounds: 4
batch_size: 4
optimizer: adamw
lr: 0.002
max_grad_norm: 1.0
schedule: linear
eval_every: null
