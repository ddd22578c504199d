# @package defense.quantize
# Rounds each tensor of a client's update to evenly spaced levels, of which zero is one.
_target_: fedbench.defenses.settings.Quantize
bits: 8
