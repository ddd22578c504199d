# @package defense.median
# The server takes the coordinate-wise median of the updates.
_target_: fedbench.defenses.settings.Median
