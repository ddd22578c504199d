# @package _global_
# mGAN-AI on updates that arrive shuffled and without senders: link them, then attack a chain.
defaults:
  - mgan_ai@attack
  - _self_

fl:
  anonymous: true

attack:
  _target_: fedbench.attacks.mgan_ai.settings.AnonymousMganAi
  linking:
    methods: [joint, siamese, raw_updates]  # all are evaluated, and a chain of the first is attacked. Paper: siamese
    every: 6  # link every sixth round. Paper: 1
    max_rounds: 10  # the maximum number of linked rounds
    queue: 3  # descriptors kept per chain, and the number of neighbors that vote
    siamese:
      shadow_clients: 5
      shadow_rounds: 4  # observed rounds, at the same interval as the linked rounds
      solver_steps: 30  # for each update's representatives
      steps: 200
      lr: 0.001
      backbone: null  # or a timm model on the hub, such as timm/resnet18.a1_in1k. Paper: an ImageNet model
