# @package defense.enclave
# A simulated trusted execution environment: it hides updates and sends every client the same model.
_target_: fedbench.defenses.settings.Enclave
min_cohort: 3  # a round with fewer updates is aborted
