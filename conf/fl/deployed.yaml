# Audit a deployed speech recognizer with attack=speaker_audit, without training it.
# See docs/methods/speaker_audit.md.
_target_: fedbench.services.settings.Deployed
recogniser: null  # a Hugging Face ID or directory, file.py:function, or a CSV of the transcripts that a service returned
non_members: null  # speakers known not to be members: a list of the dataset's IDs, or the path of more recordings
# Reference recognizers, in the same forms, that calibrate each recording's difficulty. The audited one is excluded.
references: [facebook/wav2vec2-base-960h, openai/whisper-tiny]
language: null  # for a multilingual Whisper, such as en; null: detected automatically
