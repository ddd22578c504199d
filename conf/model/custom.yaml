# Your own network, from a function that takes no arguments and returns an nn.Module.
_target_: fedbench.models.settings.Custom
factory: null  # file.py:function or package.module:function
mean: [0.0]  # the network receives (image - mean) / std, for images in [0, 1]; one entry or three
std: [1.0]
