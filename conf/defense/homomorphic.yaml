# @package defense.homomorphic
# The server adds CKKS ciphertexts and holds no secret key. Needs the extra 'homomorphic'.
_target_: fedbench.defenses.settings.Homomorphic
min_cohort: 3  # a round with fewer updates is aborted
