# @package attack.prior
# A narrow DCGAN, trained on the public images with WGAN-GP and a reconstruction loss, in a few minutes of one core.
# "Paper:" marks where a default departs from the paper; prior=dcgan_paper undoes these.
_target_: fedbench.models.priors.settings.Dcgan
seed: 0  # separate from the run's seed, so that runs with different seeds share it
conditional: false
latent: 128
width: 32  # channels next to the image; they double twice toward the latents. Paper: 128
kernel: 4  # of the generator's transposed convolutions, 2 or 4. Paper: 2
max_size: 32  # larger images are learned at this size, and samples are scaled up
epochs: 25  # passes of the critic over the public images. Paper: 100
max_steps: 2200  # of the generator. Paper: null, no cap
batch_size: 32  # Paper: 64
critic_steps: 1  # for each step of the generator. Paper: 5
lr: 0.001  # Paper: 0.0001
penalty: 10.0  # on the critic's gradient
averaging: 0.99  # decay of a moving average of the generator's weights, which becomes the prior. Paper: 0
reconstruction: 100.0  # weight of reconstructing public images from their principal components. Paper: 0
