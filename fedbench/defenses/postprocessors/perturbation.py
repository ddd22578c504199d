"""Noise and clipping. Their parameters are in units of the gradient, so they do not depend on the learning rate."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from fedbench.federation.hooks import Defense
from fedbench.federation.messages import Update, Weights
from fedbench.federation.settings import TrainingConfig
from fedbench.tasks.base import Examples


def add_gaussian_noise(delta: Weights, sigma: float) -> Weights:
    """Return `delta` plus independent noise with standard deviation `sigma` on each entry."""
    return {name: value.add(torch.randn_like(value), alpha=sigma) for name, value in delta.items()}


def clip_norm(delta: Weights, bound: float) -> Weights:
    """Return `delta`, scaled down if necessary so that its joint L2 norm is at most `bound`."""
    # In float32, the rounding error in the norm of millions of entries is enough to break a privacy bound.
    norms = [torch.linalg.vector_norm(value, dtype=torch.float64) for value in delta.values()]
    divisor = max(torch.stack(norms).norm().item() / bound, 1.0)
    return {name: value / divisor for name, value in delta.items()}


@dataclass(eq=False)
class GradientNoise(Defense):
    """Adds Gaussian noise with standard deviation `sigma` times the effective step size of `training`."""

    sigma: float
    training: TrainingConfig
    update_mechanisms = frozenset({"gaussian_noise"})

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        sigma = self.sigma * self.training.get_effective_step_size(update.samples)
        return replace(update, delta=add_gaussian_noise(update.delta, sigma))


@dataclass(eq=False)
class GradientClipping(Defense):
    """Clips the L2 norm of an update.

    Attributes:
        bound: The maximum norm, in units of the gradient.
        per_layer: Whether to clip each tensor separately.
        training: Determines the effective step size, by which `bound` is multiplied.
    """

    bound: float
    per_layer: bool
    training: TrainingConfig
    update_mechanisms = frozenset({"clipping"})

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        bound = self.bound * self.training.get_effective_step_size(update.samples)
        groups = [{name: value} for name, value in update.delta.items()] if self.per_layer else [update.delta]
        delta = {name: value for group in groups for name, value in clip_norm(group, bound).items()}
        return replace(update, delta=delta)
