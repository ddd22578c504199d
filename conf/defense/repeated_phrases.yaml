# @package defense.repeated_phrases
# A model-free baseline: each client drops the rows whose responses share a phrase.
_target_: fedbench.defenses.filters.settings.RepeatedPhrases
words: 4  # in a phrase
repeats: 3  # the number of one client's rows that must contain it
