# @package _global_
# Hitaj et al.: a malicious client trains a generator against the global model, then trains on the generated images.
# Paper: one target class. Here one conditional generator covers all of the victim's classes.
dataset:
  spare_classes: 1  # the label of the generated images

attack:
  _target_: fedbench.attacks.mgan_ai.baselines.settings.Hitaj
  samples: 500  # generated images to evaluate
  steps: 10  # generator steps per round
  noise: 100  # the length of the latent vector
  lr: 0.0002
  batch_size: 32
  fake_share: 0.5  # generated images added per image of the controlled client
  spare_classes: ${dataset.spare_classes}
