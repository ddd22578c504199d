# Natural Questions, each with a passage, from qa/nq/ in the data directory or else downloaded.
# CC BY-SA 3.0.
defaults:
  - /tuning
  - _self_

_target_: fedbench.data.text.settings.Benchmark
name: nq
samples_per_client: 150  # null: partition all samples
test_samples: 200  # maximum size of the test set; null: all
train_files: [train.json]
test_files: [test.json]
url: https://raw.githubusercontent.com/ZrW00/GraCeFul/dcb5a05935e936475581e7bd7a3a227c10679a41/datasets/QuestionAnswering/nq
sha256:
  train.json: f25424a02210cbd68934cdcc6671e6da84a95c7107a0c22b99242b6a4114b400
  test.json: 60d7dc58880b77c9b9c0d2fc9b0bed2e444d24c12d562301ea15d55523412cdf
credit: "Natural Questions: T. Kwiatkowski and others, TACL 2019. The subset of Z. Wu and others, COLING 2025."
