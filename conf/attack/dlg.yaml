# @package _global_
# Deep Leakage from Gradients (Zhu et al., 2019), with the GGL paper's budget at 32 px.
# Unlike the paper, it applies the estimated defense to each candidate, and its L-BFGS uses a line search.
defaults:
  - /inverting
  - _self_

attack:
  _target_: fedbench.attacks.inversion.settings.PixelSearch
  distance: squared  # squared, cosine or layer_cosine
  labels: searched  # searched: optimized with the images; inferred: from the last layer's gradient
  optimizer: lbfgs  # or adam
  steps: 300
  restarts: 4  # the result with the lowest loss is kept
  lr: 0.1  # Adam's learning rate
  signed: false  # whether Adam gets only the gradient's sign
  tv: 0.0  # weight of the total variation
  norm: 0.0  # weight of the images' L2 norm
