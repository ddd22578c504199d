# Questions about a story, from qa/coqa/ in the data directory. For research only.
# The stories keep their sources' terms.
defaults:
  - /tuning
  - _self_

_target_: fedbench.data.text.settings.Benchmark
name: coqa
samples_per_client: 80  # null: partition all samples. dev.json has 400 rows
test_samples: 200  # maximum size of the test set; null: all
train_files: [coqa-train-v1.0.json, train.json, dev.json]  # the first that exists
test_files: [coqa-dev-v1.0.json, test.json]
url: https://nlp.stanford.edu/data/coqa
credit: "CoQA: S. Reddy, D. Chen and C. D. Manning, TACL 2019."
