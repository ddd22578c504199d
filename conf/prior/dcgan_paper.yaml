# @package attack.prior
# The GGL paper's widths, optimizer and epochs. It trained on 162,000 faces; that needs a GPU.
# One departure remains: the projection is batch-normalized by channel, where the authors' code does so by unit.
defaults:
  - dcgan
  - _self_

width: 128
kernel: 2
epochs: 100
max_steps: null
batch_size: 64
critic_steps: 5
lr: 0.0001
averaging: 0.0
reconstruction: 0.0
