"""Bayesian optimization in one trust region (TuRBO-1: Eriksson et al., NeurIPS 2019), on BoTorch's Gaussian process."""

import math
from typing import Any

import torch
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor
from torch.quasirandom import SobolEngine

from fedbench._internal.progress import track_progress
from fedbench.gradients.optimizers import Loss, Solution

INITIAL_LENGTH, MAX_LENGTH, MIN_LENGTH = 0.8, 1.6, 2**-7  # of the trust region's side, in the unit cube
SUCCESS_TOLERANCE = 3  # consecutive improvements after which the trust region grows
PERTURBED_COORDINATES = 20  # the mean number in which a candidate differs from the best point
CANDIDATE_COUNT = 1000
INITIAL_FIT_STEPS, REFIT_STEPS = 30, 3  # of Adam on the kernel's parameters, which carry over between batches


def minimize_with_turbo(
    loss: Loss, like: Tensor, *, evaluations: int, initial: int, batch: int, box: float
) -> Solution:
    """Return the best point found (NaN if a loss was not finite), and the lowest loss after each batch.

    Args:
        loss: Maps candidates x dimensions to one loss per candidate.
        like: A 1 x dimensions tensor with the result's dtype and device.
        evaluations: The total number of candidates to evaluate.
        initial: How many of them form the initial Sobol design.
        batch: The number of candidates per iteration.
        box: The bound on each coordinate's magnitude.
    """
    size = like.numel()
    sobol = SobolEngine(size, scramble=True, seed=int(torch.randint(2**31, ())))

    def to_latents(points: Tensor) -> Tensor:
        return (box * (2 * points - 1)).to(like)

    @torch.no_grad()
    def evaluate_points(points: Tensor) -> Tensor:
        return loss(to_latents(points)).double().cpu()

    points = sobol.draw(initial, dtype=torch.float64)
    losses = evaluate_points(points)
    length, streak, process, history = INITIAL_LENGTH, 0, None, [losses.min().item()]
    for _ in track_progress(range((evaluations - initial) // batch), "search"):
        if not losses.isfinite().all():
            return like * torch.nan, history
        process = _fit_gaussian_process(points, -losses[:, None], process)
        lengthscales = process.covar_module.lengthscale.detach().flatten()
        radii = length / 2 * lengthscales / lengthscales.log().mean().exp()
        perturbations = radii * (2 * sobol.draw(CANDIDATE_COUNT, dtype=torch.float64) - 1)
        candidates = (
            points[losses.argmin()] + perturbations * (torch.rand_like(perturbations) < PERTURBED_COORDINATES / size)
        ).clamp(0, 1)
        with torch.no_grad():
            chosen = MaxPosteriorSampling(process, replacement=False)(candidates, batch)
        new_losses = evaluate_points(chosen)
        streak = max(streak, 0) + 1 if new_losses.min() < losses.min() else min(streak, 0) - 1
        if streak >= SUCCESS_TOLERANCE or -streak >= math.ceil(max(4, size) / batch):
            length, streak = min(max(length * (2 if streak > 0 else 0.5), MIN_LENGTH), MAX_LENGTH), 0
        points, losses = torch.cat([points, chosen]), torch.cat([losses, new_losses])
        history.append(losses.min().item())
    return to_latents(points[losses.argmin()][None]), history


def _fit_gaussian_process(points: Tensor, objectives: Tensor, previous: SingleTaskGP | None) -> SingleTaskGP:
    process: Any = SingleTaskGP(points, objectives)
    if previous is not None:
        process.covar_module.load_state_dict(previous.covar_module.state_dict())
        process.likelihood.load_state_dict(previous.likelihood.state_dict())
    likelihood = ExactMarginalLogLikelihood(process.likelihood, process)
    # BoTorch keeps these parameters in their bounds by its optimizer, not by a transform.
    bounded = [(value, bounds) for _, value, bounds in process.named_parameters_and_constraints() if bounds]
    optimizer = torch.optim.Adam(process.parameters(), 0.1)
    for _ in range(INITIAL_FIT_STEPS if previous is None else REFIT_STEPS):
        optimizer.zero_grad()
        (-likelihood(process(points), process.train_targets)).backward()
        optimizer.step()
        for value, bounds in bounded:
            value.detach().clamp_(min=1.01 * bounds.lower_bound.item())
    return process.eval()
