# Any of torchvision's classifiers.
_target_: fedbench.models.settings.Torchvision
name: resnet18
pretrained: false  # if true, the weights' own mean and std replace those below
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
options: {}  # for the constructor, as in +model.options.image_size=32
