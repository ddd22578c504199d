# @package _global_
# A speaker audit in seconds, on synthetic speech.
defaults:
  - override /attack: speaker_audit
  - override /dataset: synthetic_speech

model:
  width: 64
  layers: 3
  stretch: 0.0
fl:
  clients: 10
  rounds: 30
  weight_decay: 0.0
  batch_size: 8
