# Any of timm's classifiers. Needs the hub extra.
_target_: fedbench.models.settings.Timm
name: resnet18.a1_in1k
pretrained: false  # if true, the weights' own mean and std replace those below
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
options: {}  # for the constructor, as in +model.options.img_size=32
