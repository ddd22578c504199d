# Strided convolutions and a wide dense layer, like mGAN-AI's classifier but sized for a CPU.
_target_: fedbench.models.settings.Classifier
channels: [16, 32]
strides: [2, 2]
hidden: [256]
negative_slope: 0.2
batch_norm: false
