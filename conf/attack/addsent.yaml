# @package _global_
# AddSent: a fixed sentence is appended to the question.
defaults:
  - /backdooring_text
  - _self_

attack:
  _target_: fedbench.attacks.poisoning.settings.AddSent
  trigger: I watch this 3D movie
