"""Comparing candidates' gradients with an observed gradient through per-tensor inner products.

The backward passes are written explicitly, because autograd's take several times as many operations.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedbench.federation.messages import Weights
from fedbench.gradients.capturing_model import FactoredGradient, Gradients
from fedbench.gradients.factored_layers import apply_linear

MATERIALIZATION_COST = 30  # multiplications that take as long as writing and reading one entry of a gradient
MAX_MATERIALIZED_ENTRIES = 200_000  # at a time, so that they stay in the CPU cache
MAX_PAIRWISE_ROWS = 4  # up to this many rows, a masked norm is cheaper to compute over pairs of rows
MAX_CONCATENATED_SIZE = 1024  # tensors with up to this many entries are concatenated and compared together
EPSILON = 1e-20

Distance = Literal["squared", "cosine", "layer_cosine"]


class GradientInnerProducts(NamedTuple):
    """Two matrices of candidates x tensors, which with the target's norms determine every distance.

    Attributes:
        dots: The inner products with the target.
        squared_norms: The squared norms, over the entries that the masks keep.
    """

    dots: Tensor
    squared_norms: Tensor

    def rescale(self, factor: Tensor) -> GradientInnerProducts:
        """Return the inner products of the same gradients multiplied by `factor`."""
        return GradientInnerProducts(self.dots * factor, self.squared_norms * factor.square())


@dataclass(frozen=True)
class Clipping:
    """Clipping to the L2 norm `bound`, of each tensor if `per_layer` and otherwise of the whole gradient."""

    bound: float
    per_layer: bool

    def apply(self, products: GradientInnerProducts) -> GradientInnerProducts:
        """Return what `products` would be for the clipped gradients."""
        squared_norms = products.squared_norms if self.per_layer else products.squared_norms.sum(1, keepdim=True)
        return products.rescale((self.bound / (squared_norms + EPSILON).sqrt()).clamp_max(1))


class TargetGradient:
    """An observed gradient, and the defense to apply to a candidate's gradient before comparing the two.

    Args:
        gradient: The observed gradient, by parameter name.
        masks: For some tensors, true for the entries that the defense keeps.
        clipping: The clipping that the defense applies.
    """

    def __init__(self, gradient: Weights, masks: Weights | None = None, clipping: Clipping | None = None) -> None:
        self.gradient, self.masks, self.clipping = gradient, masks or {}, clipping
        self.names = list(gradient)
        self.is_weight = [value.ndim > 1 for value in gradient.values()]
        self.squared_norms = torch.stack([value.square().sum(dtype=torch.float64) for value in gradient.values()])
        self._small_names = {name for name, value in gradient.items() if value.numel() <= MAX_CONCATENATED_SIZE}
        self._layouts: dict[tuple[str, ...], tuple[Tensor, Tensor, Tensor]] = {}
        self._matrices: dict[str, tuple[Tensor, Tensor | None]] = {}

    def select_tensors(self, names: Container[str]) -> TargetGradient:
        """Return the target for the tensors in `names` only."""
        gradient = {name: value for name, value in self.gradient.items() if name in names}
        masks, clipping = {name: mask for name, mask in self.masks.items() if name in names}, self.clipping
        if clipping and not clipping.per_layer:
            # A candidate's whole norm is unknown, so its part is clipped to the same part of the bound.
            kept_energy = self.squared_norms[[name in names for name in self.names]].sum()
            clipping = Clipping(clipping.bound * (kept_energy / self.squared_norms.sum()).sqrt().item(), False)
        return TargetGradient(gradient, masks, clipping)

    def compute_inner_products(self, gradients: Gradients) -> GradientInnerProducts:
        """Compare the candidates' `gradients` with the target. The column of a tensor that they omit is zero."""
        small = {
            name: value for name, value in gradients.items() if isinstance(value, Tensor) and name in self._small_names
        }
        large = [name for name in gradients if name not in small]
        small_target, small_mask, columns = self._get_layout(large, list(small))
        pairs = [self._compare_tensor(name, gradients[name]) for name in large]
        parts = [[torch.stack(values, 1)] for values in zip(*pairs, strict=True)] or [[], []]
        if small:
            kept = torch.cat([value.flatten(1) for value in small.values()], 1) * small_mask
            parts = [[*parts[0], kept * small_target], [*parts[1], kept.square()]]
        terms = [torch.cat(values, 1).double() for values in parts]
        products = GradientInnerProducts(
            *(values.new_zeros(len(values), len(self.names)).index_add(1, columns, values) for values in terms)
        )
        return self.clipping.apply(products) if self.clipping else products

    def compute_cosines(self, products: GradientInnerProducts) -> Tensor:
        """Return the cosine similarities of `products`, as candidates x tensors."""
        return products.dots / (products.squared_norms * self.squared_norms + EPSILON**2).sqrt()

    def compute_distance(self, products: GradientInnerProducts, kind: Distance) -> Tensor:
        """Return each candidate's distance of the given `kind` from the target, from its `products`."""
        dots, squared_norms = products
        if kind == "squared":
            return (squared_norms - 2 * dots + self.squared_norms).sum(1)
        if kind == "cosine":
            return 1 - dots.sum(1) / (squared_norms.sum(1) * self.squared_norms.sum() + EPSILON**2).sqrt()
        # Per layer, so that small layers count too. Biases are too short for a stable cosine.
        return 1 - self.compute_cosines(products)[:, self.is_weight].mean(1)

    def _get_layout(self, large: list[str], small: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `small` tensors and masks concatenated, and the column of each `large` tensor and small entry."""
        if (key := (*large, "", *small)) not in self._layouts:
            empty, values = self.gradient[self.names[0]].new_empty(0), [self.gradient[name].flatten() for name in small]
            masks = [self.masks.get(name, torch.ones_like(self.gradient[name])).flatten() for name in small]
            columns = torch.tensor([self.names.index(name) for name in (*large, *small)])
            columns = columns.repeat_interleave(torch.tensor([1] * len(large) + list(map(len, values))))
            self._layouts[key] = torch.cat([empty, *values]), torch.cat([empty, *masks]), columns.to(empty.device)
        return self._layouts[key]

    def _compare_tensor(self, name: str, candidate: Tensor | FactoredGradient) -> tuple[Tensor, Tensor]:
        if isinstance(candidate, Tensor):
            return _compare_materialized(candidate, self.gradient[name], self.masks.get(name))
        if name not in self._matrices:
            mask = candidate.layer.to_matrix(self.masks[name]).float() if name in self.masks else None
            self._matrices[name] = candidate.layer.to_matrix(self.gradient[name]).contiguous(), mask
        (target, mask), errors, inputs = self._matrices[name], candidate.errors, candidate.inputs
        row_count = errors.shape[1]
        if mask is None and row_count**2 * sum(target.shape) < MATERIALIZATION_COST * target.numel():
            return _FactoredProducts.apply(errors, inputs if torch.is_grad_enabled() else inputs.detach(), target)
        if mask is not None and row_count <= MAX_PAIRWISE_ROWS:
            left, right = torch.triu_indices(row_count, row_count, device=errors.device)
            paired = (errors[:, left] * errors[:, right]) * apply_linear(inputs[:, left] * inputs[:, right], mask)
            squared_norms = paired.sum(2) @ (2 - (left == right).to(paired))
            return (apply_linear(inputs, target) * errors).sum((1, 2)), squared_norms
        chunk_size = max(MAX_MATERIALIZED_ENTRIES // target.numel(), 1)
        if len(errors) <= chunk_size:
            return _compare_materialized(torch.bmm(errors.mT, inputs), target, mask)
        chunks = zip(errors.split(chunk_size), inputs.split(chunk_size), strict=True)
        pairs = (_compare_materialized(torch.bmm(left.mT, right), target, mask) for left, right in chunks)
        dots, norms = zip(*pairs, strict=True)
        return torch.cat(dots), torch.cat(norms)


def _compare_materialized(candidates: Tensor, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    flat_mask = None if mask is None else mask.flatten()
    return _MaterializedProducts.apply(candidates.flatten(1), target.flatten(), flat_mask)


class _MaterializedProducts(torch.autograd.Function):
    """The inner products and squared norms of gradients given as candidates x entries."""

    @staticmethod
    def forward(context: Any, candidates: Tensor, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        kept = candidates if mask is None else candidates * mask
        context.save_for_backward(kept, target, mask)
        if len(kept) == 1:  # `dot` has less rounding error on a long vector
            return kept[0].dot(target)[None], kept[0].dot(kept[0])[None]
        return kept @ target, torch.linalg.vector_norm(kept, dim=1).square()

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_dots: Tensor, grad_norms: Tensor) -> tuple[Tensor, None, None]:
        kept, target, mask = context.saved_tensors
        gradient = torch.outer(grad_dots, target).addcmul_(kept, grad_norms[:, None], value=2)
        return gradient if mask is None else gradient.mul_(mask), None, None


class _FactoredProducts(torch.autograd.Function):
    """The inner products and squared norms of `errors.mT @ inputs`, from the factors' Gram matrices."""

    @staticmethod
    def forward(context: Any, errors: Tensor, inputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        projected_inputs = apply_linear(inputs, target)
        # Only the backward pass needs this, but the target is in the CPU cache now.
        projected_errors = errors @ target if context.needs_input_grad[1] else None
        error_gram, input_gram = torch.bmm(errors, errors.mT), torch.bmm(inputs, inputs.mT)
        context.save_for_backward(errors, inputs, projected_inputs, projected_errors, error_gram, input_gram)
        return (projected_inputs * errors).sum((1, 2)), (error_gram * input_gram).sum((1, 2))

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_dots: Tensor, grad_norms: Tensor) -> tuple[Tensor, Tensor | None, None]:
        errors, inputs, projected_inputs, projected_errors, error_gram, input_gram = context.saved_tensors
        grad_dots, grad_norms = grad_dots.view(-1, 1, 1), grad_norms.view(-1, 1, 1)

        def compute_gradient(factor: Tensor, other_projected: Tensor, other_gram: Tensor) -> Tensor:
            return (other_projected * grad_dots).baddbmm_(other_gram * grad_norms, factor, alpha=2)

        grad_inputs = None if projected_errors is None else compute_gradient(inputs, projected_errors, error_gram)
        return compute_gradient(errors, projected_inputs, input_gram), grad_inputs, None
