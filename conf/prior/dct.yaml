# @package attack.prior
# Low-frequency DCT basis functions with the public images' spectrum.
# Needs only a few dozen of them, of any size.
_target_: fedbench.models.priors.settings.Dct
components: 256  # over all channels; the coefficients that vary most are kept
