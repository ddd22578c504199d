# Synthetic words in synthetic voices, for smoke runs.
# Needs no download, and results do not transfer to real speech.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.SyntheticSpeech
speakers: 40
recordings: 8  # per speaker, of about one second each
seed: 0  # of the corpus, which the run's seed does not change
