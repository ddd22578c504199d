"""Constraints on a layer's input that an update reveals. Checking images against one runs only the earlier layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.image_prior import ImageParameterization
from fedbench.gradients.capturing_model import FactoredGradient
from fedbench.gradients.factored_layers import LayerCapture
from fedbench.gradients.inner_products import EPSILON
from fedbench.gradients.layer_capture import capture_inputs

SAMPLES_PER_VALUE = 0.5  # the effective number of independent measurements in one value of a constraint
LEARNING_RATE = 1.0


@dataclass(frozen=True)
class ActivationConstraint:
    """The known value of a function of one layer's input.

    Attributes:
        weight_name: The name of the layer's weight.
        measure: The function.
        values: Its result for the true images.
        error: The squared error of `values`, relative to their squared norm.
    """

    weight_name: str
    measure: Callable[[Tensor], Tensor]
    values: Tensor
    error: float = 0.0


def compute_constraint_loss(case: Case, constraints: Sequence[ActivationConstraint], images: Tensor) -> Tensor:
    """Return the negative log-likelihood of `constraints` given `images` and the model of `case`.

    The variance is estimated from the residual, so this loss outweighs the prior as the fit improves.
    """
    total, names = images.new_zeros(()), [constraint.weight_name for constraint in constraints]
    for constraint, inputs in zip(constraints, capture_inputs(case.model.model, names, images), strict=True):
        actual, expected = constraint.measure(inputs), constraint.values
        if constraint.weight_name in case.defense.maybe_clipped:
            actual = actual * (expected.norm() / (actual.norm() + EPSILON)).clamp_max(1)
        relative_error = (actual - expected).square().sum() / (expected.square().sum() + EPSILON)
        total = total + SAMPLES_PER_VALUE * expected.numel() / 2 * (relative_error + constraint.error + 1e-8).log()
    return total


def fit_constraints(
    case: Case, candidate: ImageParameterization, constraints: Sequence[ActivationConstraint], steps: int
) -> None:
    """Optimize `candidate` in place for `steps` steps to satisfy `constraints` on the model of `case`."""
    optimizer = torch.optim.Adam([candidate.parameters], LEARNING_RATE, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 - step / steps) ** 2)
    for _ in range(steps):
        images, prior_loss = candidate()
        optimizer.zero_grad()
        (prior_loss + compute_constraint_loss(case, constraints, images)).backward(inputs=[candidate.parameters])
        optimizer.step()
        scheduler.step()


def find_patch_constraints(case: Case) -> list[ActivationConstraint]:
    """Return a constraint on the image's patches if `case` has one image and a learned position embedding.

    The embedding is added to the first layer's output, so it has that output's gradient. Given that, the layer's
    weight gradient is linear in the patches.
    """
    if case.count > 1 or case.defense.is_sparsified or not case.model.uncaptured:
        return []
    with torch.no_grad():
        probe = case.model.compute_gradients(case.gradient, case.probes[None, :1], lambda logits: logits[:, 0].sum())
    first = next((value for value in probe.values() if isinstance(value, FactoredGradient)), None)
    if first is None:
        return []
    position_count, width = first.errors.shape[1:]

    def get_patch_rows(values: Tensor) -> Tensor:
        return values.reshape(-1, width)[-position_count:]  # without any class tokens

    for name in case.model.uncaptured:
        # The embedding is the parameter whose gradient on the probe equals that of the first layer's output.
        gradient = probe.get(name)
        if not isinstance(gradient, Tensor) or gradient.shape[-1] != width or gradient.numel() < position_count * width:
            continue
        if get_patch_rows(gradient).allclose(first.errors[0], atol=0):
            return [_build_patch_constraint(case, first.layer, get_patch_rows(case.gradient[name]))]
    return []


def find_batch_norm_constraints(case: Case) -> list[ActivationConstraint]:
    """Return a constraint on the first batch normalization's input, if the update of `case` has its running statistics.

    In train mode the gradient is invariant to brightness and contrast, but the running statistics reveal them.
    """
    before, after = case.observed.weights, case.observed.update.buffers
    layers = ((name, layer) for name, layer in case.global_model.named_modules() if isinstance(layer, _BatchNorm))
    name, layer = next(layers, ("", None))
    keys = (f"{name}.running_mean", f"{name}.running_var")
    if layer is None or not (layer.training and layer.affine and layer.momentum and after.keys() >= set(keys)):
        return []
    if after[keys[1]].equal(before[keys[1]]):
        return []
    decay = (1 - layer.momentum) ** case.knowledge.recipe.count_steps(case.observed.samples_per_client)
    mean, variance = ((after[key] - decay * before[key]) / (1 - decay) for key in keys)

    def measure(inputs: Tensor) -> Tensor:
        return torch.cat(torch.std_mean(inputs.transpose(0, 1).flatten(1), dim=1))

    error = 1e-5 if case.step_count == 1 else 1e-3
    return [ActivationConstraint(f"{name}.weight", measure, torch.cat([variance.clamp_min(0).sqrt(), mean]), error)]


def _build_patch_constraint(case: Case, layer: LayerCapture, errors: Tensor) -> ActivationConstraint:
    left, values, right = torch.linalg.svd(errors.double(), full_matrices=False)
    # Directions near the level of the rounding error or the noise are down-weighted.
    scale = (values.square() + max(1e-4 * values[0].item(), 100 * case.defense.noise_std) ** 2).rsqrt()[:, None]
    mixing = (scale * values[:, None] * left.T).to(errors)
    expected = (scale * right @ layer.to_matrix(case.gradient[layer.weight_name]).double()).to(errors)

    def measure(inputs: Tensor) -> Tensor:
        return mixing @ replace(layer, inputs=inputs, patches=None).get_input_rows(1)[0]

    return ActivationConstraint(layer.weight_name, measure, expected)
