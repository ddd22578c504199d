# The CIFAR variant of ResNet-18, untrained, which the GGL paper attacks on faces.
# It has a 3 x 3 stem of stride 1 and no max pooling, so it takes 15 times the arithmetic of model=resnet18.
_target_: fedbench.models.settings.CifarResNet18
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
