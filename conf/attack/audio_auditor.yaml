# @package _global_
# The Audio Auditor of 2019: a decision tree on each query's transcript, confidence and length.
# Unlike the released code, it is trained and tested at the same query count, with one encoding of transcripts for both.
# Its training rows are drawn as in the 2021 paper, about 500 per class, where the 2019 code has one per speaker.
defaults:
  - /auditing
  - _self_

attack:
  _target_: fedbench.attacks.speaker.settings.AudioAuditor
