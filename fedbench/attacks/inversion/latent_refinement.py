"""GGL's optional second stage: gradient descent on the latents, through smoothed gates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbench._internal.interception import override_operations
from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.soft_gates import SoftGates
from fedbench.gradients.inner_products import EPSILON
from fedbench.gradients.optimizers import Loss, Solution, minimize_with_adam
from fedbench.models.priors.base import Prior

# Noise reaches the latents through the slopes of the gates, so it calls for softer gates and a stronger prior.
# Each pair is interpolated between these ratios of the noise's standard deviation to a typical gradient's norm.
RELATIVE_NOISES = 0.0, 0.007
INITIAL_SOFTNESSES, FINAL_SOFTNESSES = (0.3, 0.6), (0.1, 0.25)
PRIOR_WEIGHTS = 0.003, 0.015  # of the latents' mean square
MOMENTUM = 0.8
PRECONDITIONER_POWER = 0.2
GATE_PROBE_COUNT = 16
CHUNK_SIZE = 32  # images that are generated at a time


@dataclass(frozen=True)
class LatentRefinement:
    """Runs Adam for `steps` steps at the rate `lr`, with larger steps for the latents that change the image most."""

    steps: int
    lr: float

    def __call__(
        self,
        case: Case,
        start: Tensor,
        sensitivities: Tensor,
        relative_noise: float,
        generate_batches: Callable[[Tensor], Tensor],
        compute_distances: Loss,
    ) -> Solution:
        """Return the refined latents, and the loss at each step.

        Args:
            case: The update to invert.
            start: The initial latents, 1 x dimensions.
            sensitivities: The result of `measure_sensitivities` for each dimension.
            relative_noise: The standard deviation of the update's noise, divided by a typical gradient's norm.
            generate_batches: Maps rows of latents to candidate batches.
            compute_distances: Maps candidate batches to their matching losses.
        """
        gates = SoftGates(case.model.model, case.probes[:GATE_PROBE_COUNT])
        initial_softness, final_softness, prior_weight = (
            float(np.interp(relative_noise, RELATIVE_NOISES, values))
            for values in (INITIAL_SOFTNESSES, FINAL_SOFTNESSES, PRIOR_WEIGHTS)
        )
        softnesses = iter(np.geomspace(initial_softness, final_softness, self.steps).tolist())
        preconditioner = sensitivities**PRECONDITIONER_POWER

        def compute_loss(offsets: Tensor) -> Tensor:
            latents = start + preconditioner * offsets
            batches = generate_batches(latents)  # with the generator's own gates
            with override_operations(gates.start_pass(next(softnesses))):
                return compute_distances(batches)[0] + prior_weight * latents.square().mean()

        offsets, history = minimize_with_adam(
            compute_loss,
            torch.zeros_like(start),
            steps=self.steps,
            lr=self.lr,
            momentum=MOMENTUM,
            bounds=(-torch.inf, torch.inf),
        )
        return start + preconditioner * offsets, history


@torch.no_grad()
def measure_sensitivities(prior: Prior, label: Tensor) -> Tensor:
    """Return how far a unit step in each latent moves a sample of the class `label`, with a root mean square of 1."""
    origin = torch.randn(1, prior.latent).to(label.device)
    reference, steps = prior(origin, label[None]), torch.eye(prior.latent, device=label.device)
    images = (prior(origin + chunk, label.expand(len(chunk))) for chunk in steps.split(CHUNK_SIZE))
    distances = torch.cat([(chunk - reference).flatten(1).norm(dim=1) for chunk in images])
    return distances / (distances.square().mean().sqrt() + EPSILON)
