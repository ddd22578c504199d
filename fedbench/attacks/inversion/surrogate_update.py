"""Surrogate updates: what a client with other images would have sent, with the same model and estimated defense."""

from dataclasses import replace

import torch
from torch import Tensor

from fedbench.attacks.controls import compute_class_mean_images
from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.labels import infer_labels
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.federation.messages import Weights
from fedbench.gradients.inner_products import EPSILON, TargetGradient
from fedbench.tasks.classification import LabelledImages

MIN_SIGNAL_TO_NOISE = 6  # a weaker signal, in standard deviations of the noise, counts as zero


def build_surrogate_update(case: Case, data: LabelledImages, *, defended: bool) -> ObservedUpdate:
    """Return the update that the client of `case` would have sent after training on `data`.

    Args:
        case: The observed update.
        data: `case.count` surrogate images.
        defended: Whether to apply the defense that was estimated from the observed update.
    """
    gradient, step_size = case.replay_training(data), case.observed.get_step_size(case.knowledge)
    if defended:
        gradient = _apply_defense(case, gradient, data.labels)
    delta = {name: value * -step_size for name, value in gradient.items()}
    return replace(case.observed, update=replace(case.observed.update, delta=delta, buffers={}))


def _apply_defense(case: Case, gradient: Weights, labels: Tensor) -> Weights:
    defense, noise_std = case.defense, case.defense.noise_std
    if not case.is_usable:
        return {name: torch.zeros_like(value) for name, value in gradient.items()}
    if defense.clipping.per_layer:
        gradient = {name: value / max(value.norm() / defense.clipping.bound, 1) for name, value in gradient.items()}
    if defense.is_noisy:
        # Noise hides clipping, so the surrogate's signal is limited to the strength of the observed one.
        observed_signal = _measure_signal(case, case.gradient, infer_labels(case))
        ratio = observed_signal / max(_measure_signal(case, gradient, labels), EPSILON)
        scale = min(ratio, 1) if observed_signal > MIN_SIGNAL_TO_NOISE * noise_std else 0
        gradient = {name: scale * value + noise_std * torch.randn_like(value) for name, value in gradient.items()}
    for name, mask in defense.get_masks(case.gradient).items():
        if defense.is_sparsified:
            magnitudes = gradient[name].abs()
            mask = magnitudes > magnitudes.flatten().kthvalue(int((~mask).sum())).values
        gradient[name] = gradient[name] * mask
    return gradient


def _measure_signal(case: Case, gradient: Weights, labels: Tensor) -> float:
    """Project `gradient` onto that of the class mean images, which is independent of its noise."""
    reference = case.replay_training(compute_class_mean_images(labels, case.knowledge.public))
    products = TargetGradient(gradient).compute_inner_products({name: value[None] for name, value in reference.items()})
    return (products.dots.sum() / (products.squared_norms.sum() + EPSILON).sqrt()).item()
