"""Generative Gradient Leakage (Li et al., CVPR 2022): search a generator's latent space for the update's images."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedbench.attacks.findings import Curves
from fedbench.attacks.inversion.case import Case, Recovery
from fedbench.attacks.inversion.labels import infer_labels_by_row_sum
from fedbench.attacks.inversion.latent_refinement import LatentRefinement, measure_sensitivities
from fedbench.errors import require_extra
from fedbench.gradients.inner_products import EPSILON, TargetGradient
from fedbench.gradients.objectives import WholeGradient
from fedbench.gradients.optimizers import (
    Loss,
    Solution,
    minimize_with_cma_es,
    minimize_with_step_decay,
    minimize_with_unbounded_lbfgs,
)
from fedbench.models.priors.base import Prior
from fedbench.tasks.classification import LabelledImages

SCALE_SAMPLE_COUNT = 8  # samples of the prior that determine a typical gradient's norm
REFINEMENT_CURVE = "matching loss, refinement"


@dataclass(frozen=True)
class LatentSolver:
    """Minimizes the squared distance between gradients over a generator's latents.

    Attributes:
        prior: The generator.
        optimizer_name: `cma`, `bayes`, `adam` or `lbfgs`.
        optimizer_options: The keyword arguments of that optimization loop.
        restarts: The number of searches. The result with the lowest loss is kept.
        penalty: The weight of the latents' KL divergence from a standard normal distribution.
        layer_count: The number of final convolution and dense layers whose gradients are matched. None for all.
        is_relative: Whether each candidate's gradient is scaled to a typical defended gradient's norm, and the distance
            is divided by its square, so that `penalty` has the same effect under any defense. Otherwise the distance
            is divided by the number of tensors.
        refinement: The stage that follows each search, if the generator is differentiable.
    """

    prior: Prior
    optimizer_name: str
    optimizer_options: dict[str, Any]
    restarts: int
    penalty: float
    layer_count: int | None
    is_relative: bool
    refinement: LatentRefinement

    def __call__(self, case: Case) -> Recovery:
        labels = infer_labels_by_row_sum(case)
        objective = WholeGradient(case.model, select_final_layers(case, self.layer_count), labels, "squared")
        conditions = labels.clamp_max(case.knowledge.classes - 1)  # a model may have more outputs than classes
        size = case.count * self.prior.latent

        def generate_batches(latents: Tensor) -> Tensor:
            images = self.prior(latents.reshape(-1, self.prior.latent), conditions.repeat(len(latents)))
            return images.unflatten(0, (len(latents), -1))

        @cache
        @torch.no_grad()
        def measure_typical_norm() -> float:
            samples = generate_batches(torch.randn(SCALE_SAMPLE_COUNT, size).to(labels.device))
            return math.sqrt(objective.compute_inner_products(samples).squared_norms.sum(1).mean().item() + EPSILON)

        def compute_distances(batches: Tensor) -> Tensor:
            if not self.is_relative:
                return objective.compute_distances(batches) / len(objective.target.names)
            products, norm = objective.compute_inner_products(batches), measure_typical_norm()
            products = products.rescale(norm / (products.squared_norms.sum(1, keepdim=True) + EPSILON).sqrt())
            return objective.target.compute_distance(products, "squared") / norm**2

        def compute_losses(latents: Tensor) -> Tensor:
            return compute_distances(generate_batches(latents)) + self.penalty * _compute_kl_divergence(latents)

        def run_search() -> tuple[Tensor, Curves]:
            latents, history = self._minimize(compute_losses, torch.randn(1, size).to(labels.device))
            if not (self.refinement.steps and generate_batches(latents.clone().requires_grad_()).requires_grad):
                return latents, {"matching loss": history}
            sensitivities = measure_sensitivities(self.prior, conditions[0]).repeat(case.count)
            relative_noise = case.defense.noise_std / measure_typical_norm()
            latents, refined_history = self.refinement(
                case, latents, sensitivities, relative_noise, generate_batches, compute_distances
            )
            return latents, {"matching loss": history, REFINEMENT_CURVE: refined_history}

        trials = [run_search() for _ in range(self.restarts)]
        with torch.no_grad():
            final_losses = compute_losses(torch.cat([latents for latents, _ in trials]))
            latents, curves = trials[final_losses.nan_to_num(torch.inf).argmin()]
            data = LabelledImages(generate_batches(latents)[0], labels)
        method = f"latent search by {self.optimizer_name}" + ", then refined" * (REFINEMENT_CURVE in curves)
        return Recovery(data, method, curves)

    def _minimize(self, losses: Loss, start: Tensor) -> Solution:
        if self.optimizer_name == "cma":
            return minimize_with_cma_es(losses, torch.zeros_like(start), **self.optimizer_options)
        if self.optimizer_name == "bayes":
            with require_extra("bayesian", "attack.optimizer=bayes"):
                from fedbench.attacks.inversion.bayesian import minimize_with_turbo
            return minimize_with_turbo(losses, start, **self.optimizer_options)
        minimize = minimize_with_step_decay if self.optimizer_name == "adam" else minimize_with_unbounded_lbfgs
        return minimize(lambda latents: losses(latents)[0], start, **self.optimizer_options)


def select_final_layers(case: Case, count: int | None) -> TargetGradient:
    """Return the target of `case` from its last `count` convolution and dense layers on, or all of it for None.

    A candidate's backward pass then ends at the first of these layers. Layers whose update is zero do not count.
    """
    if count is None:
        return case.target
    layers = case.model(case.probes[None, :2])[1]
    starts = [
        index
        for index, layer in enumerate(layers)
        if not layer.normalization and layer.weight_name in case.gradient and case.gradient[layer.weight_name].any()
    ]
    if len(starts) <= count:
        return case.target
    names = {name for layer in layers[starts[-count] :] for name in (layer.weight_name, layer.bias_name) if name}
    return case.target.select_tensors(names)


def _compute_kl_divergence(latents: Tensor) -> Tensor:
    """For each row, the KL divergence from N(0, 1) of the normal distribution with its mean and variance."""
    variance, mean = torch.var_mean(latents, dim=1, correction=int(latents.shape[1] > 1))
    return (mean.square() + variance - 1 - (variance + 1e-10).log()) / 2
