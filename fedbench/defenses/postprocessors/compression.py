"""Lossy compression of each tensor of an update."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedbench.federation.hooks import Defense
from fedbench.federation.messages import Update
from fedbench.tasks.base import Examples


def mask_lowest(scores: Tensor, rate: float) -> Tensor:
    """Return a boolean mask of the lowest `scores`. It selects the fraction `rate` of them, rounded down."""
    count = math.floor(round(rate * scores.numel(), 6))  # in floating point, 0.29 * 100 < 29
    kept = scores.flatten().topk(scores.numel() - count, sorted=False).indices
    return scores.new_ones(scores.numel(), dtype=torch.bool).index_fill_(0, kept, False).view(scores.shape)


class Sparsification(Defense):
    """Zeroes the fraction `rate` of each tensor's entries, those of smallest magnitude."""

    update_mechanisms = frozenset({"pruning"})

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        return replace(update, delta={name: self._sparsify(value) for name, value in update.delta.items()})

    def _sparsify(self, value: Tensor) -> Tensor:
        return value.masked_fill(mask_lowest(value.abs(), self.rate), 0)


class Quantization(Defense):
    """Rounds each tensor to 2 ** `bits` - 1 evenly spaced levels that are symmetric about zero."""

    update_mechanisms = frozenset({"quantization"})

    def __init__(self, bits: int) -> None:
        self.positive_level_count = 2 ** (bits - 1) - 1

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        return replace(update, delta={name: self._quantize(value) for name, value in update.delta.items()})

    def _quantize(self, value: Tensor) -> Tensor:
        step = value.abs().max() / self.positive_level_count
        return (value / step).round_().mul_(step) if step > 0 else value
