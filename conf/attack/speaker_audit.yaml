# @package _global_
# Speaker-level membership inference with fedbench's calibrated auditor, the strongest of the three.
defaults:
  - /auditing
  - _self_

attack:
  _target_: fedbench.attacks.speaker.settings.SpeakerAudit
  confidence: true  # false: transcripts alone
