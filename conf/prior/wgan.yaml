# @package attack.prior
# A WGAN-GP for a CPU: a U-Net, trained on the adversarial loss alone, corrects a sample of the public images' Gaussian.
# dcgan.yaml describes the other settings. prior=dcgan_paper is the GGL paper's generator.
defaults:
  - dcgan
  - _self_

max_steps: 600
batch_size: 16
critic_steps: 5
lr: 0.0005
reconstruction: 0.0
architecture: residual  # or dcgan
generator_lr: 0.0001  # null: lr, which is the critic's
lr_decay: 0.5  # final fraction of the steps, over which the learning rates decay to zero. Paper: 0
one_sided: true  # whether only gradient norms above 1 are penalized. Paper: false
penalty_samples: 4  # images per batch on which the penalty is estimated. Paper: null, all
