"""Checks that reject a user's network or factory before any training."""

import inspect

import torch
from torch import Tensor, nn

from fedbench._internal.plugins import load_function
from fedbench.errors import UserError

PROBE_BATCH_SIZE = 2  # a network that squeezes its output would lose a batch dimension of size 1
DEFAULT_REMEDY = "Change the model, dataset.size or dataset.channels."


def build_from_factory(factory: str) -> nn.Module:
    """Call `factory`, given as `file.py:function` or `package.module:function`, and check that it returns a module."""
    function = load_function(factory, "model.factory")
    if isinstance(function, nn.Module):
        raise UserError(f"model.factory={factory} is a network. Name a function that returns a new one.")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UserError(f"model.factory={factory} should be a function that needs no arguments: {error}.") from error
    network = function()
    if not isinstance(network, nn.Module):
        raise UserError(f"model.factory={factory} returned {type(network).__name__}, not a torch.nn.Module.")
    return network


@torch.no_grad()
def validate_classifier(model: nn.Module, shape: tuple[int, ...], classes: int, remedy: str = DEFAULT_REMEDY) -> None:
    """Raise a `UserError` unless `model` maps a batch of images to class scores.

    Args:
        model: The classifier, which is left in training mode.
        shape: An image's channels, height and width.
        classes: The minimum number of scores per image.
        remedy: The advice in the error if the forward pass fails.
    """
    try:
        scores = model.eval()(torch.zeros(PROBE_BATCH_SIZE, *shape))
    except Exception as error:  # a user's network may raise any type
        raise UserError(
            f"The model cannot take {' x '.join(map(str, shape))} images: {str(error).rstrip('.')}. {remedy}"
        ) from error
    model.train()
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != PROBE_BATCH_SIZE:
        actual = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise UserError(
            "The model should return a row of class scores for each image, as a tensor or under `logits`, "
            f"but {PROBE_BATCH_SIZE} images gave {actual}."
        )
    if scores.shape[1] < classes:
        raise UserError(f"The model has {scores.shape[1]} outputs, but the dataset has {classes} classes.")
