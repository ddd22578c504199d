# @package _global_
# Generative Gradient Leakage (Li et al., CVPR 2022): invert an update in a generator's latent space.
# "Paper:" marks where a default departs from it; experiment=paper_ggl undoes these. Against sparsification the paper
# prunes each candidate's gradient anew, whereas this copies the update's zeros. CMA-ES returns its mean, not its best.
defaults:
  - /prior: wgan  # Paper: dcgan_paper, and biggan on ImageNet
  - /inverting
  - _self_

attack:
  _target_: fedbench.attacks.inversion.settings.Ggl
  optimizer: cma  # cma, bayes, adam or lbfgs
  restarts: 1
  penalty: 0.1  # weight of the latents' KL divergence from a standard normal distribution, before the refinement
  layers: 11  # number of final convolution and dense layers that are matched; 11 is half a ResNet-18. Paper: null, all
  relative: true  # compare gradients at a typical defended norm. Paper: false, the squared distance per tensor
  refinement:  # Adam from the optimizer's result, through smoothed ReLUs
    steps: 160  # Paper: 0
    lr: 0.3
  cma:  # population and sigma are those of the authors' code, for 128 latents
    generations: 6  # Paper: 2222, for 40,000 evaluations
    population: 18
    sigma: 1.0  # initial standard deviation
  bayes:
    evaluations: 1000
    initial: 256
    batch: 10
    box: 2.0  # bound on each latent's magnitude
  adam:
    steps: 500  # Paper: 2500
    lr: 0.1
  lbfgs:
    steps: 25  # of up to 20 evaluations each
