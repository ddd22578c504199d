# @package attack.prior
# A diffusion model, sampled with a few deterministic DDIM steps. Needs the extra "hub".
# The latents are the initial noise, 3,072 values here: search them by gradient.
_target_: fedbench.models.priors.settings.Ddpm
model: google/ddpm-cifar10-32  # a UNet2DModel and its scheduler, on the hub or in a directory
steps: 5
chunk: 25  # images generated at a time
