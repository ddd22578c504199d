# CIFAR-10, from cifar10/ in the data directory or else downloaded.
# Credit: A. Krizhevsky, V. Nair and G. Hinton.
_target_: fedbench.data.settings.Cifar10
url: https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
md5: c58f30108f718f92721af3b95e74349a  # of the download
size: 32  # the center crop is resized to this
channels: 3  # or 1
partition: iid  # iid, dirichlet or classes
classes_per_client: 3
alpha: 0.5  # concentration of the Dirichlet partition
samples_per_client: 50  # null: partition every private image
public_samples: 10000  # maximum size of the server's public set; null: all
test_samples: 500  # maximum size of the test set; null: all
spare_classes: 0  # model outputs that no image belongs to
suggested: {rounds: 100, lr: 0.01, batch_size: 25}
