# Fredrikson et al.: gradient ascent on an input until the final model is confident of one of the victim's classes.
# Paper: maximizes the probability. Here its logarithm is maximized, whose gradient does not vanish near zero.
_target_: fedbench.attacks.mgan_ai.baselines.settings.ModelInversion
samples: 200
steps: 200
lr: 1.0
confidence: 0.9999  # an image is final once it reaches this probability
start: public_mean  # Paper: black
start_noise: 0.01  # Paper: 0, one image per class
