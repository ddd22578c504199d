# @package attack.prior
# Your own generator. Its images are resized and converted to match the public ones.
_target_: fedbench.models.priors.settings.Custom
factory: null  # file.py:function or package.module:function; takes no arguments and returns a torch.nn.Module
latent: 128  # the module is called with N x latent standard normal values
conditional: false  # true: and with N class indices
output_range: [-1.0, 1.0]  # its values for black and white
