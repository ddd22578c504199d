# mGAN-AI's four convolutions at a quarter of their width, and its dense layer cut from 12,544 units.
defaults:
  - mgan_cnn
  - _self_

channels: [8, 16, 32, 64]
strides: [1, 2, 1, 2]
