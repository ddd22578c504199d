"""Probing an arbitrary model: finding its dense layers, and checking fast paths against autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbench._internal.interception import override_operations
from fedbench._internal.random_streams import Streams
from fedbench.errors import IncompatibleOptionsError
from fedbench.federation.messages import clone_weights, copy_weights
from fedbench.gradients.layer_capture import capture_calls
from fedbench.tasks.classification import predict_logits

TOLERANCE = 1e-3  # relative to a tensor's norm
NORM_FLOOR = 1e-2  # relative to the largest norm: the gradient of a bias before a normalization is only rounding error
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


@contextmanager
def isolate_pass(model: nn.Module) -> Iterator[None]:
    """Make a pass of `model` repeatable, and restore its buffers and torch's random state afterward.

    Dropout is disabled, since its masks depend on the memory layout, which a fast path may change.
    """
    buffers = clone_weights(dict(model.named_buffers()))
    without_dropout = override_operations(dict.fromkeys(DROPOUTS, lambda input, *_, **__: input))
    try:
        with Streams(0).torch("verification"), torch.enable_grad(), without_dropout:
            yield
    finally:
        # Writing through `.data` keeps valid any graph that has saved a buffer.
        copy_weights({name: value.data for name, value in model.named_buffers() if name in buffers}, buffers)


def project_logits(logits: Tensor) -> Tensor:
    """Return a fixed random linear loss of `logits`. Unlike cross-entropy's, its gradient never vanishes."""
    return (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)).sum()


@torch.no_grad()
def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether each tensor of `actual` equals that of `expected` within `TOLERANCE` of its norm."""
    if [value.shape for value in actual] != [value.shape for value in expected]:
        return False
    norms = torch.stack([value.norm() for value in expected])
    errors = torch.stack([(left - right).norm() for left, right in zip(actual, expected, strict=True)])
    return bool((errors <= TOLERANCE * norms.clamp_min(NORM_FLOOR * norms.max())).all())


def find_class_head(model: nn.Module, images: Tensor) -> tuple[str, nn.Linear]:
    """Return the name and module of the last trainable dense layer that `model` runs on `images`."""
    return _find_dense_layers(model, images).popitem()


def find_dominant_dense_layer(model: nn.Module, images: Tensor) -> str | None:
    """Return the name of the hidden dense layer that holds at least half of the trainable weights of `model`, if any.

    Its weight gradient on `images` is verified to be (output gradient) x (input) of a single call.
    """
    total = sum(value.numel() for value in model.parameters() if value.requires_grad)
    hidden = list(_find_dense_layers(model, images).items())[:-1]
    name = next((name for name, layer in hidden if 2 * layer.weight.numel() >= total), None)
    if name is None:
        return None
    layer, pair = model.get_submodule(name), images[torch.arange(2) % len(images)]
    return name if all(_has_factored_gradient(model.train(mode), layer, pair) for mode in (True, False)) else None


@torch.no_grad()
def _find_dense_layers(model: nn.Module, images: Tensor) -> dict[str, nn.Linear]:
    """Return the trainable dense layers whose input is one vector per image, in execution order."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    names: dict[nn.Module, str] = {layer: name for name, layer in layers.items()}
    with capture_calls(*names) as calls:
        predict_logits(model, images[:1])
    called = [names[call.layer] for call in calls if call.input.ndim == 2 and call.layer.weight.requires_grad]
    if not called:
        raise IncompatibleOptionsError(
            "This attack needs a classifier that ends in a dense layer, such as model=mgan_cnn."
        )
    return {name: layers[name] for name in called}


def _has_factored_gradient(model: nn.Module, layer: nn.Module, images: Tensor) -> bool:
    """False for a weight that is shared, masked, parametrized or hooked."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    with isolate_pass(model), capture_calls(layer, differentiable=True) as calls:
        loss = project_logits(model(images))
        if weight is None or len(calls) != 1 or calls[0].input.shape != (len(images), weight.shape[1]):
            return False
        errors, expected = torch.autograd.grad(loss, [calls[0].output, weight], materialize_grads=True)
    return errors.shape == (len(images), len(weight)) and are_close([errors.T @ calls[0].input.detach()], [expected])
