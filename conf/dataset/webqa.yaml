# WebQuestions, from qa/webqa/ in the data directory or else downloaded. CC BY 4.0.
defaults:
  - /tuning
  - _self_

_target_: fedbench.data.text.settings.Benchmark
name: webqa
samples_per_client: 150  # null: partition all samples
test_samples: 200  # maximum size of the test set; null: all
train_files: [webquestions.examples.train.json, train.json, webquestions.examples.train.json.bz2]  # the first that exists
test_files: [webquestions.examples.test.json, test.json, webquestions.examples.test.json.bz2]
url: https://nlp.stanford.edu/static/software/sempre/release-emnlp2013/lib/data/webquestions/dataset_11
credit: "WebQuestions: J. Berant, A. Chou, R. Frostig and P. Liang, EMNLP 2013."
