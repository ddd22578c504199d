# @package _global_
# GradInversion (Yin et al., 2021) as the GGL paper runs it.
# It lacks the BatchNorm prior, which needs the client's batch statistics, and the consensus between restarts.
defaults:
  - idlg
  - _self_

attack:
  optimizer: adam
  steps: 8000
  tv: 0.1
  norm: 0.000001
