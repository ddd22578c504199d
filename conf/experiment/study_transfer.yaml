# @package _global_
# Must the shadow models have the target's architecture, which model= selects?
defaults:
  - /model@attack.study.models.conv_ctc: conv_ctc
  - /model@attack.study.models.lstm_ctc: lstm_ctc
  - /model@attack.study.models.gru_ctc: gru_ctc
  - _self_
  - override /attack: speaker_audit

attack:
  study:
    vary: architecture
    repeats: 10
