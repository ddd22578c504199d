# @package defense.trimmed_mean
# The server averages each coordinate without its largest and smallest values.
_target_: fedbench.defenses.settings.TrimmedMean
trim: 0.2  # the fraction of a round's updates discarded at each end, rounded down
