# @package defense.dynamic_participation
# The victim participates intermittently, joins late or leaves early.
_target_: fedbench.defenses.settings.DynamicParticipation
probability: 0.1  # of joining a round that it is sampled for
joins_after: 0  # rounds
leaves_after: null  # rounds; null: never
