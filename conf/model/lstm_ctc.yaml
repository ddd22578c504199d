# A bidirectional LSTM speech recognizer.
_target_: fedbench.models.speech_settings.RecurrentCtc
cell: lstm
width: 160  # both directions together
layers: 2
stride: 5  # 10 ms frames per step
dropout: 0.0
stretch: 0.2  # training changes the tempo by up to this fraction
