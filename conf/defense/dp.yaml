# @package defense.dp
# Client-level differential privacy.
# Clients also withhold their buffers and their true sample counts.
_target_: fedbench.defenses.settings.DifferentialPrivacy
placement: local  # each client adds noise; central: the server adds it to the sum, and sees the updates without noise
noise_multiplier: 1.0  # the noise's standard deviation divided by bound
bound: 0.01  # maximum L2 norm of an update, in units of the weights
delta: 1.0e-5
# The sample count that every client reports, unless fl.samples_per_round is set. null: 1
nominal_samples: ${oc.select:dataset.samples_per_client,null}
