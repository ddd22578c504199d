# Synthetic questions about pets, for smoke runs. Needs no download, and results do not transfer to real text.
defaults:
  - /tuning
  - _self_

_target_: fedbench.data.text.settings.SyntheticQuestions
samples_per_client: 150  # null: partition all samples
test_samples: 200  # maximum size of the test set; null: all
