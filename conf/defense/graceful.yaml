# @package defense.graceful
# GraCeFul splits the rows into two clusters by their gradients, and always drops the smaller cluster.
_target_: fedbench.defenses.filters.settings.Graceful
central: false  # true: on all clients' rows pooled, as published, which a federation could not do
