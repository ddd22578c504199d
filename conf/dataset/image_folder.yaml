# Your images: one subdirectory per class, or one flat directory.
_target_: fedbench.data.settings.ImageFolder
path: null
size: 32  # the center crop is resized to this
channels: 3  # or 1
partition: iid  # iid, dirichlet or classes
classes_per_client: 1
alpha: 0.5  # concentration of the Dirichlet partition
samples_per_client: null  # null: partition every private image
public_samples: 10000  # maximum size of the server's public set; null: all
test_samples: 500  # maximum size of the test set; null: all
spare_classes: 0  # model outputs that no image belongs to
suggested: {rounds: 50, lr: 0.01, batch_size: 16}
