# @package _global_
# Every step of Hitaj's attack, in seconds.
defaults:
  - override /attack: hitaj_gan

fl: {clients: 4, rounds: 3}
attack: {samples: 64, steps: 5}
