# @package attack.prior
# GGL's prior for ImageNet: a pretrained class-conditional BigGAN-deep, fed tanh(z).
# Needs the extra "biggan".
_target_: fedbench.models.priors.settings.BigGan
path: null  # a directory with config.json and pytorch_model.bin; the error for null gives their URLs
truncation: 1.0  # as in the authors' code; lower values give higher fidelity and less diversity
chunk: 10  # images generated at a time
