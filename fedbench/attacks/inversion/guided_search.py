"""The search of `attack=inversion`: the most probable images, given the update and a prior on images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from fedbench._internal.progress import track_progress
from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.constraints import ActivationConstraint, compute_constraint_loss
from fedbench.attacks.inversion.damped_target import DampedTarget
from fedbench.attacks.inversion.image_prior import ImageParameterization
from fedbench.attacks.inversion.labels import LogitErrors
from fedbench.attacks.inversion.soft_gates import SoftGates
from fedbench.gradients.capturing_model import Gradients
from fedbench.gradients.inner_products import EPSILON, GradientInnerProducts, TargetGradient

IMAGE_LR, ERROR_LR, GATE_LR = 0.25, 0.03, 0.3
INITIAL_SOFTNESS, FINAL_SOFTNESS, NOISY_FINAL_SOFTNESS = 1.0, 0.06, 0.2
GATE_PENALTY = 0.08  # on the gates' offsets; noise raises it by up to 1, so that they do not fit the noise
SAMPLES_PER_IMAGE = 1000  # the effective number of independent measurements that an update has for each image
BIAS_WEIGHT = 0.05  # of a bias tensor in the loss, relative to a weight tensor
NOISY_MIN_RESIDUAL = 0.12  # the fraction of a tensor that is assumed unexplained when noise hides the true fraction
IMPUTATION_INTERVAL = 5  # steps


class GuidedSearch:
    """Maximum a posteriori gradient matching, which approximates all local steps by one.

    Args:
        case: The update to invert.
        candidate: The images, which `run` optimizes in place.
        labels: The label of each image.
        constraints: What is known about the images' activations.
        error_scale: The magnitude of an image's logit errors, or None to estimate it during the search.
    """

    def __init__(
        self,
        case: Case,
        candidate: ImageParameterization,
        labels: Tensor,
        constraints: Sequence[ActivationConstraint],
        error_scale: float | None = None,
    ) -> None:
        self.case, self.candidate, self.labels, self.constraints = case, candidate, labels, constraints
        self.is_scale_known = error_scale is not None
        self.errors = LogitErrors(case, labels)
        self.gates = SoftGates(case.model.model, case.probes)
        # The gradient of a normalization's weight is determined by that of the preceding layer.
        self.names = case.gradient.keys() - case.normalization_names
        with torch.no_grad():
            gradients = self._compute_gradients(candidate.get_images(), INITIAL_SOFTNESS)
            self.names -= _find_vanishing_biases(gradients)
            gradients = {name: value for name, value in gradients.items() if name in self.names}
            self.damped = DampedTarget(case, gradients)
            products = TargetGradient(self.damped.observed).compute_inner_products(gradients)
        dot, squared_norm = (values.sum().item() for values in products)
        self.errors.scale = error_scale or self.errors.scale * abs(dot) / (squared_norm + EPSILON)
        signal = abs(dot) / (squared_norm + EPSILON) ** 0.5
        # 0 without noise, and 1 if the noise exceeds the signal of a typical pixel.
        self.noise_level = min(case.defense.noise_std * candidate.centers.numel() ** 0.5 / (signal + EPSILON), 1.0)

    def run(self, steps: int, initial_progress: float = 0.0) -> list[float]:
        """Optimize the candidate, and return the unexplained fraction of the update at each step.

        Args:
            steps: The number of Adam steps.
            initial_progress: The fraction of the coarse-to-fine schedule to skip.
        """
        groups = [
            (IMAGE_LR, [self.candidate.parameters]),
            (ERROR_LR, self.errors.get_parameters()),
            (GATE_LR, self.gates.offsets),
        ]
        parameters = [value for _, values in groups for value in values]
        options = [{"params": values, "lr": (1 - initial_progress) * lr} for lr, values in groups if values]
        optimizer = torch.optim.Adam(options, betas=(0.9, 0.99), eps=1e-12, foreach=True)
        scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1, 2 * (1 - step / steps)))
        final_softness = FINAL_SOFTNESS + (NOISY_FINAL_SOFTNESS - FINAL_SOFTNESS) * self.noise_level**0.5
        history = []
        for step in track_progress(range(steps), "search"):
            images, prior_loss = self.candidate()
            progress = initial_progress + (1 - initial_progress) * step / steps
            softness = INITIAL_SOFTNESS * (final_softness / INITIAL_SOFTNESS) ** progress
            gradients = self._compute_gradients(images, softness)
            if self.case.defense.pruning_thresholds and step % IMPUTATION_INTERVAL == 0:
                self.damped.impute_pruned_entries(gradients)
            products = self.damped.compute_inner_products(gradients)
            matching_loss, unexplained = self._compute_matching_loss(products)
            loss = matching_loss + prior_loss + compute_constraint_loss(self.case, self.constraints, images)
            if self.gates.offsets:
                offsets = torch.cat([offset.flatten() for offset in self.gates.offsets])
                loss = loss + (GATE_PENALTY + self.noise_level) / 2 * offsets.square().sum()
            optimizer.zero_grad()
            loss.backward(inputs=parameters)
            optimizer.step()
            scheduler.step()
            if not self.is_scale_known:
                self._update_error_scale(products)
            history.append(unexplained)
        return history

    def _compute_gradients(self, images: Tensor, softness: float) -> Gradients:
        handlers = self.gates.start_pass(softness)
        return self.case.model.compute_gradients(self.names, images[None], self.errors.compute_loss, handlers)

    def _compute_matching_loss(self, products: GradientInnerProducts) -> tuple[Tensor, float]:
        """Return the update's negative log-likelihood. Each tensor's variance is estimated from its residual."""
        is_weight, target_energies = self.damped.is_weight, self.damped.target.squared_norms
        noise_variance = self.case.defense.noise_std**2
        residuals = products.squared_norms - 2 * products.dots + target_energies
        with torch.no_grad():
            # The noise estimate is off by a few percent, so more than its expected energy is subtracted.
            noise_energies = 1.3 * self.damped.sizes * noise_variance
            energies = products.squared_norms.maximum(target_energies - 1.5 * noise_energies) + EPSILON
            fractions = ((residuals - noise_energies) / energies).clamp(NOISY_MIN_RESIDUAL * self.noise_level + 1e-5, 2)
            mean_fraction = fractions[is_weight].mean()
            weights = is_weight + BIAS_WEIGHT * ~is_weight
            sample_counts = SAMPLES_PER_IMAGE * self.case.count * weights / weights.sum()
            variances = noise_variance + energies * (fractions + mean_fraction) / 2 / sample_counts
        return (residuals / variances).sum() / 2, mean_fraction.item()

    def _update_error_scale(self, products: GradientInnerProducts) -> None:
        """Weight gradients confound image contrast with the errors' magnitude, so the biases determine the latter."""
        is_bias = ~self.damped.is_weight & ~self.damped.maybe_clipped
        dot, squared_norm = (values.detach()[is_bias if is_bias.any() else ...].sum() for values in products)
        self.errors.scale *= (dot / (squared_norm + EPSILON)).clamp(0.3, 3).item() ** 0.3


def _find_vanishing_biases(gradients: Gradients) -> set[str]:
    """Return the biases whose gradient is only rounding error, as before a normalization."""
    biases = {name: value for name, value in gradients.items() if isinstance(value, Tensor) and value.ndim == 2}
    magnitudes = {name: value.abs().max().item() for name, value in biases.items()}
    return {name for name, magnitude in magnitudes.items() if magnitude < 1e-5 * max(magnitudes.values())}
