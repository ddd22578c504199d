# AT&T faces, harder: other clients hold the victim's subjects without glasses, so labels do not identify the victim.
defaults:
  - att
  - _self_

shared_subjects: [4, 7, 19]
