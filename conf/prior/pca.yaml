# @package attack.prior
# The mean of the public images plus their leading principal components. Fitted in seconds.
_target_: fedbench.models.priors.settings.Pca
seed: 0  # of the randomized SVD
components: 128  # N public images give at most N - 1
