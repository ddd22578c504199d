# @package _global_
# The Audio Auditor's second study: how many queries does an audit need?
defaults:
  - override /attack: speaker_audit

attack:
  study:
    vary: queries
    values: [1, 2, 3, 4, 5, 6, 7, 8]
    repeats: 100
