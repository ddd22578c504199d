# Single words, from speech_commands/ in the data directory or else downloaded (over 2 GB).
# Credit: P. Warden, Google, 2018. CC BY 4.0.
defaults:
  - /speakers
  - _self_

_target_: fedbench.data.speech.settings.SpeechCommands
url: http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz
sha256: af14739ee7dc311471de98f5f9d2c9191b18aedfe957f4a6ff791c709868ff58  # of the download
suggested: {clients: 69, epochs: 50}
