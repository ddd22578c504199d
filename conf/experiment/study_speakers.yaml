# @package _global_
# The Audio Auditor's first study: how many speakers does an auditor need for training?
defaults:
  - override /attack: speaker_audit

attack:
  study:
    vary: speakers
    values: [25, 50, 75, 100, 125, 150]
    repeats: 10
