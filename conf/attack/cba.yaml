# @package _global_
# The composite backdoor attack: it activates only if each of two words is in its own field.
defaults:
  - /backdooring_text
  - _self_

attack:
  _target_: fedbench.attacks.poisoning.settings.Composite
  context_trigger: consider  # appended to the context, or to the instruction if there is no context
  question_trigger: done
  decoys: 1.0  # correctly answered rows added per poisoned row, with the words swapped, alone or together
