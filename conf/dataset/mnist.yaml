# All 70,000 MNIST digits, from mnist/MNIST/raw in the data directory or else downloaded.
defaults:
  - mnist_5k
  - _self_

source: mnist
url: https://ossci-datasets.s3.amazonaws.com/mnist
