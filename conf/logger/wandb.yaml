# Weights & Biases: online if you are logged in, otherwise offline in the output directory.
_target_: fedbench.reporting.settings.Logger
mode: auto  # or online, offline
project: ${oc.env:WANDB_PROJECT,fedbench}
entity: null
private_images: false  # true logs all images, including those from your own data
