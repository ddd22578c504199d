# @package _global_
# The Audio Auditor of 2021: a random forest on statistics of transcripts alone.
# Its letter vectors are one-hot, where the released code takes pretrained ones, and a word without a counterpart
# has similarity 0, where that code compares it with a random vector. Its character diff is minimal, unlike difflib's.
defaults:
  - /auditing
  - _self_

attack:
  _target_: fedbench.attacks.speaker.settings.AudioAuditor2021
