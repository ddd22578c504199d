# A tiny torchvision VisionTransformer, built for the dataset's image size.
_target_: fedbench.models.settings.SmallVit
patch: 4
layers: 2
heads: 4
width: 64
mlp_width: 128
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
