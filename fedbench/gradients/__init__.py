"""Gradient matching: layer capture, surrogate ReLU, matching losses and optimizers."""
