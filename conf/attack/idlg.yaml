# @package _global_
# iDLG (Zhao et al., 2020): DLG with the label inferred from the last layer's gradient.
defaults:
  - dlg
  - _self_

attack:
  labels: inferred
