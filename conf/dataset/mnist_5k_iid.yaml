# The embedded digits, with an IID partition and no victim trait.
defaults:
  - mnist_5k
  - _self_

partition: iid
victim_rotation: 0
suggested: {rounds: 30, lr: 0.1, batch_size: 10}
