# Only train the federation.
_target_: fedbench.attacks.settings.NoAttack
