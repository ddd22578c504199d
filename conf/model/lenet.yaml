# The sigmoid LeNet of "Deep Leakage from Gradients", with weights uniform in (-0.5, 0.5).
_target_: fedbench.models.settings.LeNet
mean: [0.0]
std: [1.0]
