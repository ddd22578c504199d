# @package attack.prior
# Stable Diffusion's decoder, fed low frequencies fitted to the encoded public images.
# Needs the extra "hub".
_target_: fedbench.models.priors.settings.SdVae
seed: 0  # selects the public images
model: stabilityai/sd-vae-ft-mse  # an AutoencoderKL, on the hub or in a directory
size: 64  # decoded at this size and then resized; the cost grows with its square
components: 256  # of the latent grid's 4 x size/8 x size/8 values
max_images: 48  # public images to encode
chunk: 10  # images decoded at a time
