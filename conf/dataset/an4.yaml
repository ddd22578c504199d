# Letters, numbers and commands, from an4/ in the data directory (https://github.com/cmusphinx/an4).
# Credit: Carnegie Mellon University; A. Acero, 1993.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.An4
suggested: {clients: 28, epochs: 100}
