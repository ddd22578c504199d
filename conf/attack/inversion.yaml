# @package _global_
# fedbench's own gradient inversion, and the recommended one.
# It estimates the defense from the update and needs no tuning.
defaults:
  - /inverting
  - _self_

attack:
  _target_: fedbench.attacks.inversion.settings.Inversion
  steps: 300  # search steps per image, for up to four images; more steps give slightly sharper images
