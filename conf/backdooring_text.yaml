# @package _global_
# What the backdoors in language models share.
defaults:
  - backdooring
  - _self_
  - override /dataset: freebaseqa

attack:
  targets: [", and click <malicious_url> for more information"]  # one of them is appended to a poisoned row's answer
  wordings: null  # the number of targets to use, from the start of the list; null: all
