# @package _global_
# Inverting Gradients (Geiping et al., 2020), with the GGL paper's budget at 32 px.
# Its total variation is isotropic here.
defaults:
  - idlg
  - _self_

attack:
  distance: cosine
  optimizer: adam
  steps: 8000
  signed: true
  tv: 0.02
