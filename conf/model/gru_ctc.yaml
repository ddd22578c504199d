# A bidirectional GRU speech recogniser.
_target_: fedbench.models.speech_settings.RecurrentCtc
cell: gru
width: 160  # both directions together
layers: 2
stride: 5  # frames of 10 ms to a step
dropout: 0.0
stretch: 0.2  # training changes the tempo by up to this share
