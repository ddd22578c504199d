# @package defense.sparsify
# Zeroes the entries of smallest magnitude in each tensor of a client's update.
_target_: fedbench.defenses.settings.Sparsify
rate: 0.9  # the fraction of entries zeroed
