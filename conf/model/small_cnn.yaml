# Two 5 x 5 convolutions with pooling, and no hidden dense layer.
_target_: fedbench.models.settings.Classifier
channels: [16, 32]
strides: [1, 1]
kernel: 5
padded: false
pool: true
batch_norm: false
