# @package _global_
# What all speaker audits share.
defaults:
  - override /dataset: speechocean762

attack:
  queries: 8  # the maximum number of recordings queried per speaker
  recordings: trained  # members are queried with recordings that were trained on; unseen: with withheld ones
  shadows: 2  # shadow recognizers that the auditor trains on the public speakers
  study: null  # see experiment=study_queries and the other study_* experiments
