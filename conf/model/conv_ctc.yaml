# A fast convolutional speech recognizer.
_target_: fedbench.models.speech_settings.ConvolutionalCtc
width: 96
layers: 8
kernel: 3
stride: 5  # 10 ms frames per step
dropout: 0.0
stretch: 0.2  # training changes the tempo by up to this fraction
