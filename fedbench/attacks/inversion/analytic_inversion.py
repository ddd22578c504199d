"""Solving for one image's activations, layer by layer, in a single backward pass.

A layer's weight gradient is linear in its input once the gradient at its output is known, so least squares gives the
input. The input's signs show which units of the preceding ReLU were active, which gives the gradient at the previous
layer's output. A ReLU that cannot be solved keeps the activation pattern of the current estimate of the image.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, one_hot

from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.constraints import ActivationConstraint
from fedbench.gradients.factored_layers import LayerCapture
from fedbench.gradients.surrogate_relu import POOLING_PADDING, GateOverrides, apply_surrogate_relu
from fedbench.gradients.windows import Windows

MAX_RELATIVE_RESIDUAL = 0.02  # the fraction of a layer's gradient that a solution may leave unexplained
ZERO_THRESHOLD = 10  # an activation within this many standard errors of zero counts as zero
CHECKSUM_TOLERANCE = 0.01  # relative; how closely flipping one unit must correct a checksum
MAX_POSITIONS = 1024  # the linear system is dense in the positions of a feature map
RIDGE = 1e-13
MIN_POSITION_WEIGHT = 1e-7  # relative to the largest; a position with less weight in the system is not solved


def solve_activations(case: Case, estimate: Tensor, errors: Tensor) -> list[ActivationConstraint]:
    """Return the input of each layer that can be solved, in execution order.

    Args:
        case: An update from a single image.
        estimate: The current estimate of that image, 1 x C x H x W.
        errors: The gradient at the logits.
    """
    solver, images = _ActivationSolver(case), estimate.detach().requires_grad_()
    logits, layers = case.model(images[None], solver.get_handlers())
    layers = [layer for layer in layers if not layer.normalization and layer.weight_name in case.gradient]
    for layer in layers:
        layer.output.node.register_prehook(partial(solver.solve_layer, layer))
    torch.autograd.grad(logits, images, errors[None])
    return [solver.constraints[layer.weight_name] for layer in layers if layer.weight_name in solver.constraints]


@dataclass
class _ReluState:
    outputs: Tensor  # for the estimated image
    is_active: Tensor
    slope: float
    checksums: Tensor | None  # the previous layer's bias gradient, which is each channel's sum of the input gradient

    def backpropagate(self, upstream: Tensor) -> Tensor:
        """One activation mistaken for zero would corrupt all earlier layers, so the checksums are used to flip it."""
        gradient = upstream.where(self.is_active, upstream * self.slope)
        if self.checksums is None:
            return gradient
        flipped = upstream.where(~self.is_active, upstream * self.slope)
        rows, changes = (values.reshape(len(self.checksums), -1) for values in (gradient, flipped - gradient))
        deficits = self.checksums - rows.sum(1)
        if rows.shape[1] > 1 and (deficits.abs() / self.checksums.abs()).nanmedian() > CHECKSUM_TOLERANCE:
            return gradient  # too many errors for single flips to correct
        residuals, index = (deficits[:, None] - changes).abs().min(1)
        flips = one_hot(index, rows.shape[1]).bool() & (residuals < CHECKSUM_TOLERANCE * deficits.abs())[:, None]
        return flipped.where(flips.view(gradient.shape), gradient)


class _ActivationSolver(GateOverrides):
    def __init__(self, case: Case) -> None:
        self.case = case
        self.relus: list[_ReluState] = []
        self.constraints: dict[str, ActivationConstraint] = {}

    def apply_relu(self, inputs: Tensor, slope: float) -> Tensor:
        earlier = self.case.model.layers.captures
        checksums = self.case.gradient.get(earlier[-1].bias_name or "") if earlier else None
        if checksums is not None and len(checksums) != inputs.shape[1]:
            checksums = None
        self.relus.append(_ReluState(leaky_relu(inputs.detach(), slope), inputs.detach() > 0, slope, checksums))
        return apply_surrogate_relu(inputs, slope, self.relus[-1].backpropagate)

    def apply_max_pool(self, inputs: Tensor, windows: Windows) -> Tensor:
        return windows.to_feature_maps(windows.gather_patches(inputs, POOLING_PADDING).max(2).values)

    def solve_layer(self, layer: LayerCapture, output_gradients: tuple[Tensor | None, ...]) -> None:
        name, errors = layer.weight_name, output_gradients[layer.output.output_nr]
        if errors is None:
            return
        solution = _solve_least_squares(layer, layer.to_rows(errors, 1)[0], self.case.gradient[name])
        if solution is None or not solution.relative_residual < MAX_RELATIVE_RESIDUAL:
            return
        values, standard_errors, is_solved, relative_residual = solution
        if name in self.case.defense.pruning_thresholds:
            is_solved = is_solved & (values != 0)
        index = is_solved.nonzero().flatten()
        measure = partial(torch.take, index=index)
        self.constraints[name] = ActivationConstraint(name, measure, values[index], relative_residual)
        for relu in self.relus:
            # Comparing values finds the ReLU that produced the input, whatever reshaping lies between them.
            if relu.outputs.flatten().equal(layer.inputs.detach().flatten()):
                is_active = values > (0.0 if relu.slope else ZERO_THRESHOLD * standard_errors)
                relu.is_active = is_active.where(is_solved, relu.is_active.flatten()).view(relu.outputs.shape)


class _LayerSolution(NamedTuple):
    values: Tensor  # the flattened input
    standard_errors: Tensor
    is_solved: Tensor  # false where the gradient does not depend on the input
    relative_residual: float


def _solve_least_squares(layer: LayerCapture, errors: Tensor, gradient: Tensor) -> _LayerSolution | None:
    """`errors` has one row per output position. Returns None if the system is underdetermined or too large."""
    position_count, channel_count = layer.to_rows(layer.inputs, 1).shape[1:]
    indices = layer.windows.indices if layer.windows else torch.arange(position_count, device=errors.device)[:, None]
    tap_count = indices.shape[1]
    if position_count > MAX_POSITIONS or 1.5 * position_count > len(gradient) * tap_count or not gradient.any():
        return None
    # All input channels share one system, with an equation for each output channel and kernel tap.
    system = errors.new_zeros(position_count + 1, tap_count, len(gradient), dtype=torch.float64)
    system[indices, torch.arange(tap_count, device=errors.device)] = errors.double()[:, None]
    system = system[:-1].permute(2, 1, 0).flatten(0, 1)
    observed = layer.to_matrix(gradient).reshape(-1, channel_count).double()

    normal = system.T @ system
    weights = normal.diagonal() / (normal.diagonal().max() + 1e-300)
    normal.diagonal().add_(RIDGE * normal.diagonal().max() + 1e-300)
    inverse = normal.inverse()
    values = inverse @ (system.T @ observed)
    residuals = (observed - system @ values).square().sum(0)
    degrees_of_freedom = (system.any(1).sum() - position_count).clamp_min(1)
    standard_errors = (inverse.diagonal()[:, None] * residuals / degrees_of_freedom).sqrt()
    is_solved = (weights > MIN_POSITION_WEIGHT)[:, None].expand_as(values)

    def flatten_rows(rows: Tensor) -> Tensor:
        return (rows.T if layer.windows else rows).flatten()

    return _LayerSolution(
        flatten_rows(values.to(errors)),
        flatten_rows(standard_errors.to(errors)),
        flatten_rows(is_solved),
        (residuals.sum() / observed.square().sum()).item(),
    )
