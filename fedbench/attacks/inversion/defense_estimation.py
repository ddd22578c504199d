"""Estimating from an update which defense its sender applied."""

import math
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from fedbench.federation.messages import Weights
from fedbench.gradients.inner_products import Clipping

MIN_GAP = 0.02  # an unpruned gradient has entries far below this fraction of its mean magnitude
MIN_MISSING_COUNT = 50  # a gap is significant if about this many entries would be expected in it
MAX_SPARSE_DENSITY = 0.002  # if a smaller fraction of a tensor is nonzero, any gap above MIN_GAP is significant
NORM_TOLERANCE = 2e-5  # relative


@dataclass(frozen=True)
class DefenseEstimate:
    """The noise, clipping and pruning that an update shows.

    Attributes:
        noise_std: The standard deviation of the noise in each entry, including rounding error.
        is_noisy: Whether the noise exceeds rounding error.
        clipping: The tightest clipping that is consistent with the update. Possibly none was applied.
        maybe_clipped: The tensors that may have been scaled separately from the others.
        maybe_scaled: Whether the whole update may have been scaled.
        pruning_thresholds: For each pruned tensor, the largest magnitude that a zero can stand for.
        is_sparsified: Whether small entries were dropped throughout, as opposed to columns of the head only.
    """

    noise_std: float
    is_noisy: bool
    clipping: Clipping
    maybe_clipped: frozenset[str]
    maybe_scaled: bool
    pruning_thresholds: dict[str, float]
    is_sparsified: bool

    def get_masks(self, gradient: Weights) -> Weights:
        """Return for each pruned tensor of the observed `gradient` which entries were kept."""
        return {name: gradient[name] != 0 for name in self.pruning_thresholds}

    def describe(self, gradient: Weights) -> str:
        """Return a phrase for the report that lists the signs of a defense in the observed `gradient`."""
        sparsities = [1 - mask.float().mean().item() for mask in self.get_masks(gradient).values()]
        signs = [f"noise with standard deviation {self.noise_std:.2g}"] if self.is_noisy else []
        if self.is_sparsified:
            signs.append(f"small entries dropped ({median(sparsities):.0%} of a tensor)")
        elif 1 in sparsities:
            signs.append("an all-zero last layer, whose update may be below the precision of its weights")
        elif sparsities:
            signs.append(f"{max(sparsities):.0%} of the last layer's columns zero")
        if self.clipping.per_layer:
            signs.append(f"layers clipped to {self.clipping.bound:.3g}")
        return ", ".join(signs) or "no sign of a defense"


def estimate_defense(
    gradient: Weights, head_name: str, *, max_inactive_fraction: float, step_size: float, feeds_softmax: bool
) -> DefenseEstimate:
    """Estimate the defense that was applied to an update.

    Args:
        gradient: The mean gradient that the update implies.
        head_name: The name of the last layer's weight.
        max_inactive_fraction: The fraction of that weight's columns that can be zero without a defense.
        step_size: The factor that converts `gradient` back to the change in the weights.
        feeds_softmax: Whether the last layer feeds a softmax. Otherwise the noise cannot be measured.
    """
    norms = {name: torch.linalg.vector_norm(value, dtype=torch.float64).item() for name, value in gradient.items()}
    max_norm, head = max(norms.values()), gradient[head_name]
    tied = frozenset(name for name, norm in norms.items() if norm >= (1 - NORM_TOLERANCE) * max_norm)
    is_sparsified = any(map(_has_gap_at_zero, gradient.values()))
    if is_sparsified:
        thresholds = {name: _get_min_magnitude(value) for name, value in gradient.items() if not value.all()}
    else:
        thresholds = {head_name: torch.inf} if 1 - head.any(0).float().mean() > max_inactive_fraction else {}
    noise_std = _estimate_noise_std(head.flatten(1)) if feeds_softmax else 0.0

    def is_chosen_bound(norm: float) -> bool:
        return _is_round_number(norm) or _is_round_number(norm * step_size)

    # Noise gives all tensors of one size the same norm, which is no sign of clipping.
    is_only_noise = all(norms[name] ** 2 < 2 * gradient[name].numel() * noise_std**2 for name in tied)
    # Per-layer clipping leaves several tensors with the largest norm, or one whose norm is a round number.
    per_layer = not is_only_noise and (len(tied) > 1 or is_chosen_bound(max_norm))
    clipping = Clipping(max_norm if per_layer else sum(norm**2 for norm in norms.values()) ** 0.5, per_layer)
    is_noisy = noise_std > 0.01 * median(norm / gradient[name].numel() ** 0.5 for name, norm in norms.items())
    maybe_clipped, maybe_scaled = tied if per_layer else frozenset(), is_noisy or is_chosen_bound(clipping.bound)
    return DefenseEstimate(noise_std, is_noisy, clipping, maybe_clipped, maybe_scaled, thresholds, is_sparsified)


def remove_weight_decay(gradient: Weights, weights: Weights, head_name: str) -> Weights:
    """Return `gradient` without weight decay, which makes the column sums of `head_name` follow those of `weights`."""
    weight_sums, sums = (values[head_name].detach().double().sum(0).flatten() for values in (weights, gradient))
    if len(sums) < 8 or torch.cosine_similarity(weight_sums, sums, 0, 1e-30) < 0.99:
        return gradient
    decay = (weight_sums @ sums / (weight_sums @ weight_sums)).item()
    return {name: value - decay * weights[name].detach() for name, value in gradient.items()}


def _estimate_noise_std(head: Tensor) -> float:
    """Under a softmax each column of the head's gradient sums to zero, so any nonzero sum is noise."""
    unpruned = head[:, head.all(0)].double()
    return (unpruned.sum(0).square().mean() / len(head)).sqrt().item() if unpruned.numel() else 0.0


def _is_round_number(number: float) -> bool:
    return math.isclose(number, float(f"{number:.2g}"), rel_tol=NORM_TOLERANCE)


def _has_gap_at_zero(values: Tensor) -> bool:
    kept = values[values != 0].abs()
    if not 0 < len(kept) < values.numel():
        return False
    is_sparse = len(kept) < MAX_SPARSE_DENSITY * values.numel()
    return bool(kept.min() / kept.mean() > (MIN_GAP if is_sparse else max(MIN_GAP, MIN_MISSING_COUNT / len(kept))))


def _get_min_magnitude(values: Tensor) -> float:
    return values.abs().where(values != 0, torch.inf).min().item()
