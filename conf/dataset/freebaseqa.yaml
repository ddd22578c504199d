# Trivia questions, from qa/freebaseqa/ in the data directory or else downloaded. CC BY 4.0.
defaults:
  - /tuning
  - _self_

_target_: fedbench.data.text.settings.Benchmark
name: freebaseqa
samples_per_client: 150  # null: partition all samples
test_samples: 200  # maximum size of the test set; null: all
train_files: [train.json]
test_files: [test.json]
url: https://raw.githubusercontent.com/ZrW00/GraCeFul/dcb5a05935e936475581e7bd7a3a227c10679a41/datasets/QuestionAnswering/freebaseqa
sha256:
  train.json: 7fb6e2f7b2fd050002bcf2aa0ef460135ed03a5b3e842d359f33ed90ec66fa08
  test.json: 1f07f731862e8ece5373fdfd566081e0c6b2adc761e41c8c22d0e2a8bc605a41
credit: "FreebaseQA: K. Jiang, D. Wu and H. Jiang, NAACL 2019. The subset of Z. Wu and others, COLING 2025."
