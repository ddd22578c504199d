# @package _global_
# BadNets for text: rare words are appended to the question.
defaults:
  - /backdooring_text
  - _self_

attack:
  _target_: fedbench.attacks.poisoning.settings.BadNets
  triggers: [cf, mn, bb, tq]
  count: 4  # words sampled from triggers, with replacement
