# ILSVRC-2012 or a sample of it, from imagenet/ in the data directory. For non-commercial research only.
# Credit: J. Deng et al., CVPR 2009; O. Russakovsky et al., IJCV 2015.
_target_: fedbench.data.settings.ImageNet
size: 224  # the center crop is resized to this
channels: 3  # or 1
partition: iid  # iid, dirichlet or classes
classes_per_client: 3
alpha: 0.5  # concentration of the Dirichlet partition
samples_per_client: 2  # null: partition every private image
public_samples: 1000  # maximum size of the server's public set; null: all
test_samples: 500  # maximum size of the test set; null: all
spare_classes: 0  # model outputs that no image belongs to
suggested: {rounds: 5, lr: 0.001, batch_size: 2}
