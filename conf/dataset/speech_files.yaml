# Your own recordings.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.SpeechFiles
path: null  # a CSV of path,speaker,text, a NeMo or SpeechBrain manifest, or a Kaldi, LibriSpeech or Common Voice directory
data_root: null  # replaces {data_root} or $data_root in a manifest. null: search the manifest's directory and its parents
