# @package defense.secure_aggregation
# Pairwise masks over fixed-point integers: the server learns only the sum.
_target_: fedbench.defenses.settings.SecureAggregation
min_cohort: 3  # a round with fewer updates, or without updates from a majority, is aborted
