"""The matching loss for a model whose weights are mostly in one dense layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, fold

from fedbench._internal.interception import override_operations
from fedbench.gradients.inner_products import EPSILON
from fedbench.gradients.layer_capture import capture_calls
from fedbench.gradients.objectives import Objective

MIN_RELATIVE_EIGENVALUE = 1e-12  # smaller eigenvalues are rounding error in float64


class DenseGradient(Objective):
    """Matches the weight gradient of one wide dense layer without materializing it.

    That gradient is the sum over images of (output gradient) x (input). While there are fewer images than units,
    every image's input lies in the gradient's row space, which gives a separate loss term for each image. Its largest
    singular directions are the class means, so they are damped before the cosine is taken. All terms are computed in
    the target's singular basis, which is cheaper than the products with the whole target that `TargetGradient` takes.

    Args:
        model: The model, whose parameters are frozen in place.
        layer: The dense layer, as `find_dominant_dense_layer` verifies it.
        target: The observed gradient of the layer's weight.
        labels: The class of each image.
        classes: The number of classes.
        span: The weight of the penalty on inputs outside the row space.
    """

    DAMPING = 0.25  # squared singular values above this fraction of their mean are damped
    MIN_RELATIVE_SINGULAR_VALUE = 1e-3  # weaker directions add nothing to the cosine
    SPAN_RANK_FACTOR = 1.2  # the inputs drift during local training, which adds a few directions

    def __init__(
        self, model: nn.Module, layer: nn.Module, target: Tensor, labels: Tensor, classes: int, span: float
    ) -> None:
        self.model = model.requires_grad_(False)
        self.layer, self.labels = layer, labels
        rows, values, columns = _compute_svd(target.T)
        values = values / values[0].clamp_min(EPSILON)
        self.span_rank = round(self.SPAN_RANK_FACTOR * len(labels))
        self.span_weight = span if self.span_rank < len(values) else 0.0
        rank = max(self.span_rank, int((values > self.MIN_RELATIVE_SINGULAR_VALUE).sum()))
        self.rows, values, self.columns = rows[:, :rank], values[:rank], columns[:, :rank]
        floor = self.DAMPING * values[: len(labels)].square().mean() + EPSILON
        self.damping = (floor / (values.square() + floor)).sqrt()
        self.weights = values * self.damping.square() / ((values * self.damping).norm() + EPSILON)
        # Each image was used at a different local step, so its logits are known only approximately.
        self.logit_offsets = target.new_zeros(len(labels), classes, requires_grad=True)

    def get_parameters(self) -> list[Tensor]:
        return [self.logit_offsets]

    def __call__(self, images: Tensor) -> Tensor:
        with (
            capture_calls(self.layer, differentiable=True) as calls,
            override_operations({torch.conv2d: _handle_conv2d}),
        ):
            loss = cross_entropy(self.model(images) + self.logit_offsets, self.labels, reduction="sum")
        ((inputs, outputs, _),) = calls
        (errors,) = torch.autograd.grad(loss, outputs, create_graph=True)
        row_coordinates, column_coordinates = inputs @ self.rows, errors @ self.columns
        gram = _Gram.apply(inputs)
        squared_norm = (
            self._damp_gram(gram, row_coordinates) * self._damp_gram(errors @ errors.T, column_coordinates)
        ).sum()
        cosine = (row_coordinates * column_coordinates).sum(0) @ self.weights / squared_norm.clamp_min(EPSILON).sqrt()
        span_fraction = row_coordinates[:, : self.span_rank].square().sum(1) / (gram.diagonal() + EPSILON)
        return 1 - cosine + self.span_weight * (1 - span_fraction).mean()

    def _damp_gram(self, gram: Tensor, coordinates: Tensor) -> Tensor:
        return gram - (coordinates * (1 - self.damping)) @ coordinates.T


def _compute_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, S and V from the smaller Gram matrix, which is several times faster than `svd` for a tall matrix."""
    if len(matrix) < matrix.shape[1]:
        return _compute_svd(matrix.T)[::-1]
    precise = matrix.double()
    eigenvalues, right = (part.flip(-1) for part in torch.linalg.eigh(precise.T @ precise))
    values = eigenvalues.clamp_min(MIN_RELATIVE_EIGENVALUE * eigenvalues[0] + EPSILON**2).sqrt()
    return (precise @ (right / values)).to(matrix), values.to(matrix), right.to(matrix)


class _Gram(torch.autograd.Function):
    """`rows @ rows.T`, whose backward pass takes one matrix product where autograd's takes two."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        return rows @ rows.T

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return (upstream + upstream.T) @ context.saved_tensors[0]


class _InputConvolution(torch.autograd.Function):
    """A convolution with frozen weights. With few input channels, `fold` is a faster backward pass than oneDNN's."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
        context.weight, context.size, context.window = weight, images.shape[2:], window
        return torch.conv2d(images, weight, bias, *window)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, (stride, padding, dilation) = context.weight, context.window
        patches = weight.flatten(1).T @ upstream.flatten(2)
        return fold(patches, context.size, weight.shape[2:], dilation, padding, stride), *[None] * 5


def _handle_conv2d(input: Tensor, weight: Tensor, *options: Any, **keywords: Any) -> Tensor:
    """`nn.Conv2d` passes its bias, stride, padding, dilation and groups by position."""
    is_frozen = not any(isinstance(value, Tensor) and value.requires_grad for value in (weight, *options[:1]))
    has_few_channels = input.is_cpu and input.ndim == 4 and input.shape[1] <= 3
    if is_frozen and has_few_channels and options[4:] == (1,) and not isinstance(options[2], str):
        return _InputConvolution.apply(input, weight, *options[:4])
    return torch.conv2d(input, weight, *options, **keywords)
