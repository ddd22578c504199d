# The pretrained Whisper tiny, fine-tuned on the speech dataset.
_target_: fedbench.models.speech_settings.Whisper
name: openai/whisper-tiny  # any Whisper: a Hugging Face ID or a directory
frozen_layers: 2  # encoder layers that are not trained, of its 4. Their output is computed once, and cached
language: en  # of the dataset, for a multilingual model
save: false  # true: write the fine-tuned target and shadows to models/ in the run directory, 150 MB each
suggested:  # read by the fl configs
  epochs: 3
  central_batch_size: 8
  central_lr: 1.0e-4
  central_weight_decay: 0.01
  central_warm_up: 0
  rounds: 165  # this key and those below apply to a federation
  lr: 0.05
  server_lr: 1.0e-4
  warm_up: 10
