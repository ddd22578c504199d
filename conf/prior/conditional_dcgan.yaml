# @package attack.prior
# prior=dcgan with the class as an input of both networks.
# For data whose classes differ widely, such as CIFAR-10.
defaults:
  - dcgan
  - _self_

conditional: true
