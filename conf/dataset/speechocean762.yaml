# English sentences read by Mandarin speakers.
# From speechocean762/ in the data directory or else downloaded (0.5 GB).
# Credit: J. Zhang and others, Interspeech 2021. CC BY 4.0.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.Speechocean762
url: https://www.openslr.org/resources/101/speechocean762.tar.gz
sha256: 876c34b828c2ebcc35ba2ff1ba5947d50e6b0162fc4a4af91db0942422b3bdd5  # of the download
