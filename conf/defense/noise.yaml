# @package defense.noise
# Gaussian noise on every entry of a client's update. For a guarantee, see defense=dp.
_target_: fedbench.defenses.settings.Noise
sigma: 0.1  # the standard deviation, in units of the gradient, so independent of the learning rate
