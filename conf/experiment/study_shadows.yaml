# @package _global_
# How many shadow models does an audit need?
defaults:
  - override /attack: speaker_audit

attack:
  study:
    vary: shadows
    values: [2, 4, 6]
    repeats: 10
