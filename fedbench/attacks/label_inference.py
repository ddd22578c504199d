"""Inferring a client's labels from the update of its class head."""

import torch
from torch import Tensor

from fedbench.attacks.base import Knowledge
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.gradients.introspection import find_class_head
from fedbench.gradients.layer_capture import capture_calls

PROBE_COUNT = 256  # public images used to estimate what the model predicts
MIN_SHARE_OF_PREDICTED = 0.7


@torch.no_grad()
def estimate_class_shares(observed: ObservedUpdate, knowledge: Knowledge) -> Tensor:
    """Return the estimated fraction of each class in the sender's data, or zeros if `observed` is uninformative.

    Under cross-entropy the head's bias gradient is the mean prediction minus the class shares. The mean
    prediction on the sender's images is unknown, so that on the public images of `knowledge` is used instead.
    """
    images = knowledge.public.images[:PROBE_COUNT]
    model = observed.build_midpoint_model(knowledge)
    name, head = find_class_head(model, images)
    with capture_calls(head) as calls:
        predicted = model(images).softmax(1).mean(0)
    gradient = observed.compute_gradient(knowledge)
    bias_gradient = gradient.get(f"{name}.bias")
    if bias_gradient is None:
        bias_gradient = gradient[f"{name}.weight"] @ _fit_constant_direction(calls[0].input)
    if not bias_gradient.any() or not (predicted + bias_gradient).isfinite().all():
        return torch.zeros_like(bias_gradient)
    shares = predicted - bias_gradient
    # A negative gradient proves a class present. Elsewhere a small share is the error of that approximation.
    shares = shares.where((bias_gradient < 0) | (shares > MIN_SHARE_OF_PREDICTED * predicted), 0).clamp_min(0)
    return shares / shares.sum().clamp_min(1e-12)


def apportion_labels(shares: Tensor, count: int) -> Tensor:
    """Return `count` sorted labels in the proportions `shares`, by largest remainder. Empty if all are zero."""
    exact = shares * count / shares.sum().clamp_min(1e-12)
    counts = exact.floor().long()
    if shares.any():
        counts[(exact - counts).argsort(descending=True, stable=True)[: count - int(counts.sum())]] += 1
    return torch.repeat_interleave(counts)


def _fit_constant_direction(features: Tensor) -> Tensor:
    """Return a vector whose product with each row of `features` is near 1, so that it can replace a bias."""
    gram = features.T @ features
    ridge = 0.1 * gram.diagonal().mean().clamp_min(1e-12) * torch.eye(len(gram), device=gram.device)
    return torch.linalg.solve(gram + ridge, features.sum(0))
