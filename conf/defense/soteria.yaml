# @package defense.soteria
# Zeroes the last dense layer's update for the features that score lowest on a client's images.
_target_: fedbench.defenses.settings.Soteria
rate: 0.8  # the fraction of features pruned
max_images: 8  # a client that trained on more scores this many, drawn at random
