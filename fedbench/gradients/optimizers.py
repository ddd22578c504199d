"""Optimization loops. Each minimizes `loss` from `start`, and returns the solution and the loss at each step.

Where a loop takes `extra_parameters`, those tensors are optimized in place along with the solution.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiStepLR

from fedbench._internal.progress import track_progress

MAX_FULL_COVARIANCE_SIZE = 512  # CMA-ES uses a diagonal covariance in more dimensions

Loss = Callable[[Tensor], Tensor]
Solution = tuple[Tensor, list[float]]


def minimize_with_adam(
    loss: Loss,
    start: Tensor,
    *,
    steps: int,
    lr: float,
    momentum: float = 0.9,
    bounds: tuple[float, float] = (0, 1),
    extra_parameters: Sequence[Tensor] = (),
) -> Solution:
    """Run Adam projected onto `bounds`. The rate is `lr` for half of the `steps`, then decays linearly to zero."""
    images = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([images, *extra_parameters], lr, betas=(momentum, 0.99), eps=1e-12, fused=True)
    scheduler = LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / steps)))
    return _run_projected_steps(loss, images, scheduler, range(steps), bounds)


def minimize_with_step_decay(
    loss: Loss,
    start: Tensor,
    *,
    steps: int,
    lr: float,
    signed: bool = False,
    bound: float = torch.inf,
    extra_parameters: Sequence[Tensor] = (),
) -> Solution:
    """Run Adam as the inversion papers do: `lr` is divided by 10 at 3/8, 5/8 and 7/8 of the `steps`.

    The solution is clamped to [-`bound`, `bound`]. If `signed`, Adam gets only the sign of its gradient.
    """
    variable = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([variable, *extra_parameters], lr, fused=True)
    scheduler = MultiStepLR(optimizer, [steps * eighths // 8 for eighths in (3, 5, 7)])
    progress = track_progress(range(steps), "search")
    return _run_projected_steps(loss, variable, scheduler, progress, (-bound, bound), signed)


def minimize_with_lbfgs(loss: Loss, start: Tensor, *, steps: int) -> Solution:
    """Run SciPy's L-BFGS-B within [0, 1] for at most `steps` iterations."""
    history = []

    def to_images(flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat).to(start).reshape(start.shape)

    def evaluate_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        images = to_images(flat).requires_grad_()
        value = loss(images)
        (gradient,) = torch.autograd.grad(value, images)
        history.append(value.item())
        return history[-1], gradient.double().cpu().numpy().ravel()

    initial = start.double().cpu().numpy().ravel()
    options = {"maxiter": steps, "gtol": 0}  # a single pixel's gradient is below any tolerance from the start
    result = minimize(evaluate_loss, initial, method="L-BFGS-B", jac=True, bounds=Bounds(0, 1), options=options)
    return to_images(result.x), history


def minimize_with_unbounded_lbfgs(
    loss: Loss, start: Tensor, *, steps: int, extra_parameters: Sequence[Tensor] = ()
) -> Solution:
    """Run torch's L-BFGS for `steps` steps of up to 20 evaluations, or until the loss stalls or diverges."""
    variable = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([variable, *extra_parameters], line_search_fn="strong_wolfe")
    history: list[float] = []
    for _ in track_progress(range(steps), "search"):
        history.append(float(optimizer.step(partial(_backpropagate_loss, loss, variable, optimizer))))
        if not math.isfinite(history[-1]) or history[-1] in history[-2:-1]:
            break
    return variable.detach(), history


@torch.no_grad()
def minimize_with_cma_es(loss: Loss, start: Tensor, *, generations: int, population: int, sigma: float) -> Solution:
    """Run CMA-ES, and return the final mean (NaN if a loss was not finite) and each generation's lowest loss.

    Args:
        loss: Maps candidates x dimensions to one loss per candidate.
        start: The initial mean, 1 x dimensions.
        generations: The number of generations.
        population: The number of candidates per generation.
        sigma: The initial standard deviation.
    """
    import cma  # slow to import

    # The package's `seed` option would reset NumPy's global generator.
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    options = {
        "popsize": population,
        "CMA_diagonal": start.numel() > MAX_FULL_COVARIANCE_SIZE,
        "seed": np.nan,
        "randn": lambda *shape: rng.standard_normal(shape),
        "verbose": -9,
    }
    strategy = cma.CMAEvolutionStrategy(start[0].double().cpu().numpy(), sigma, options)
    history: list[float] = []
    for _ in track_progress(range(generations), "search"):
        candidates = strategy.ask()
        losses = loss(torch.from_numpy(np.stack(candidates)).to(start))
        if not losses.isfinite().all():
            return start * torch.nan, history
        strategy.tell(candidates, losses.tolist())
        history.append(losses.min().item())
    return torch.from_numpy(strategy.mean)[None].to(start), history


def _run_projected_steps(
    loss: Loss,
    variable: Tensor,
    scheduler: LRScheduler,
    steps: Iterable[int],
    bounds: tuple[float, float],
    signed: bool = False,
) -> Solution:
    history = []
    for _ in steps:
        history.append(_backpropagate_loss(loss, variable, scheduler.optimizer))
        if signed and variable.grad is not None:
            variable.grad.sign_()
        scheduler.optimizer.step()
        scheduler.step()
        variable.detach().clamp_(*bounds)
    return variable.detach(), torch.stack(history).tolist()


def _backpropagate_loss(loss: Loss, variable: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    optimizer.zero_grad()
    value = loss(variable)
    value.backward(inputs=optimizer.param_groups[0]["params"])
    return value.detach()
