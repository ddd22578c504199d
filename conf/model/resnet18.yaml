# torchvision's ResNet-18, unchanged and untrained.
defaults:
  - torchvision
  - _self_

name: resnet18
