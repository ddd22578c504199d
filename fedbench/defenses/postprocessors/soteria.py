"""Soteria (Sun et al., CVPR 2021): prune the last dense layer's update for most of its input features."""

import warnings
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from fedbench.defenses.postprocessors.compression import mask_lowest
from fedbench.errors import IncompatibleOptionsError
from fedbench.federation.hooks import Defense
from fedbench.federation.messages import Update
from fedbench.gradients.layer_capture import capture_calls
from fedbench.tasks.base import Examples
from fedbench.tasks.classification import LabelledImages

MAX_JACOBIAN_ENTRIES = 2**18  # per batched backward pass, which bounds its memory


@dataclass(eq=False)
class FeaturePruning(Defense):
    """Zeroes the columns of the last dense layer's update whose features have the lowest scores.

    Attributes:
        rate: The fraction of features to prune.
        max_images: The maximum number of the client's images, drawn at random, on which features are scored.
    """

    rate: float
    max_images: int
    update_mechanisms = frozenset({"pruning"})

    def transform(self, update: Update, model: nn.Module, data: Examples) -> Update:
        if not isinstance(data, LabelledImages):
            raise IncompatibleOptionsError("defense=soteria applies only to image classification.")
        images = data.images[torch.randperm(len(data))[: self.max_images]].requires_grad_()
        name, features = capture_head_input(model, images)
        is_pruned = mask_lowest(compute_feature_scores(features, images), self.rate)
        return replace(update, delta=update.delta | {name: update.delta[name].masked_fill(is_pruned, 0)})


def capture_head_input(model: nn.Module, images: Tensor) -> tuple[str, Tensor]:
    """Run `model` on `images`, and return the weight name and the input of the last dense layer that it calls."""
    names: dict[Tensor, str] = {value: name for name, value in model.named_parameters()}
    with capture_calls(*(layer for layer in model.modules() if isinstance(layer, nn.Linear))) as calls:
        model(images)
    if calls:
        features, weight = calls[-1].input, cast(Tensor, calls[-1].layer.weight)
        if features.ndim == 2 and weight in names and weight.requires_grad:
            return names[weight], features
    raise IncompatibleOptionsError(
        "defense=soteria needs a classifier that ends in a trainable dense layer, such as model=mgan_cnn."
    )


def compute_feature_scores(features: Tensor, images: Tensor) -> Tensor:
    """Return ||d feature / d image|| / |feature| for each column of `features`, summed over `images`."""

    def compute_gradient_norms(selector: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(features, images, selector.expand_as(features), retain_graph=True)
        return gradient.flatten(1).norm(dim=1)

    magnitudes = features.detach().abs().T
    scores = magnitudes.new_zeros(len(magnitudes))
    # A feature that is zero for every image has a score of zero, and needs no backward pass.
    for chunk in magnitudes.any(1).nonzero().flatten().split(max(MAX_JACOBIAN_ENTRIES // images.numel(), 1)):
        if len(chunk):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over attention
                norms = torch.vmap(compute_gradient_norms)(nn.functional.one_hot(chunk, len(scores)).to(scores))
            scores[chunk] = (norms / magnitudes[chunk]).where(magnitudes[chunk] > 0, 0).sum(1)
    return scores
