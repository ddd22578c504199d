# Audiobook sentences, from librispeech/ in the data directory or else downloaded (6 GB).
# Every subset there, or in librispeech_mini/, is read.
# Credit: V. Panayotov, G. Chen, D. Povey and S. Khudanpur, ICASSP 2015. CC BY 4.0.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.LibriSpeech
url: https://www.openslr.org/resources/12/train-clean-100.tar.gz
sha256: d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2  # of the download
