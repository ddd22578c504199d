# Your own licensed copy of TIMIT, from timit/ in the data directory.
# Get it from https://catalog.ldc.upenn.edu/LDC93S1.
# Credit: J. Garofolo and others; Linguistic Data Consortium, 1993.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.Timit
dialect_sentences: true  # false excludes SA1 and SA2, which every speaker reads
