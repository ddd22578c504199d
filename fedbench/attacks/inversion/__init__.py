"""Gradient inversion: reconstructing the training images of an update."""
