# @package defense.clip
# Scales a client's update down to a maximum L2 norm.
_target_: fedbench.defenses.settings.Clip
bound: 4.0  # in units of the gradient, so independent of the learning rate
per_layer: true  # each parameter tensor, as in the GGL paper; false: the whole update, as in its code
