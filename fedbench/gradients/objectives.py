"""The terms of a gradient-matching loss: distances from the observed gradient, and image priors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedbench.gradients.capturing_model import CapturingModel, Gradients
from fedbench.gradients.inner_products import Distance, GradientInnerProducts, TargetGradient

MAX_VALUES_PER_PASS = 160_000  # of the candidates' images; a larger pass exceeds the CPU cache
MAX_FACTORED_IMAGE_SIZE = 40_000  # for images with more values, materializing the gradient is a minor cost


class Objective:
    """Base class of the losses that measure how far a batch's gradient is from an observed one."""

    def __call__(self, images: Tensor) -> Tensor:
        """Return the loss of the batch `images`."""
        raise NotImplementedError

    def get_parameters(self) -> list[Tensor]:
        """Return the tensors to optimize in addition to the images."""
        return []


class WholeGradient(Objective):
    """The distance between a batch's whole gradient and the target. It works for any model.

    Args:
        model: The model at which the target was computed.
        target: The observed gradient.
        labels: Class indices, or class logits that are optimized with the images.
        distance: The kind of distance.
    """

    def __init__(self, model: CapturingModel, target: TargetGradient, labels: Tensor, distance: Distance) -> None:
        self.model, self.target, self.labels, self.distance = model, target, labels, distance

    def get_parameters(self) -> list[Tensor]:
        return [self.labels] if self.labels.requires_grad else []

    def __call__(self, images: Tensor) -> Tensor:
        return self.compute_distances(images[None])[0]

    def compute_distances(self, batches: Tensor) -> Tensor:
        """Return the distance of each candidate in `batches`, which is candidates x images x C x H x W."""
        return self.target.compute_distance(self.compute_inner_products(batches), self.distance)

    def compute_inner_products(self, batches: Tensor) -> GradientInnerProducts:
        """Return the inner products of each candidate in `batches` with the target, after the defense."""
        if batches[0, 0].numel() > MAX_FACTORED_IMAGE_SIZE:
            gradients = map(self._compute_materialized, batches)
        else:
            chunk_size = max(MAX_VALUES_PER_PASS // batches[0].numel(), 1) if self.model.can_batch(batches) else 1
            gradients = map(self._compute_factored, batches.tensor_split(math.ceil(len(batches) / chunk_size)))
        products = map(self.target.compute_inner_products, gradients)  # frees each gradient before computing the next
        return GradientInnerProducts(*map(torch.cat, zip(*products, strict=True)))

    def _compute_factored(self, batches: Tensor) -> Gradients:
        return self.model.compute_gradients(self.target.gradient, batches, self._compute_loss)

    def _compute_materialized(self, images: Tensor) -> Gradients:
        model, names = self.model.model, self.target.names
        with torch.enable_grad():
            loss = self._compute_loss(model(images))
        parameters = [model.get_parameter(name) for name in names]
        gradients = torch.autograd.grad(loss, parameters, create_graph=torch.is_grad_enabled(), materialize_grads=True)
        return {name: value[None] for name, value in zip(names, gradients, strict=True)}

    def _compute_loss(self, logits: Tensor) -> Tensor:
        labels = self.labels.softmax(1) if self.labels.is_floating_point() else self.labels
        return cross_entropy(logits, torch.cat([labels] * (len(logits) // len(labels))), reduction="sum") / len(labels)


def compute_total_variation(images: Tensor, power: float) -> Tensor:
    """Return the mean over the pixels of `images` of (squared norm of the spatial gradient) ** `power`."""
    corner = images[..., :-1, :-1]
    if not corner.numel():  # an image one pixel high or wide
        return corner.sum()
    squared = (images[..., :-1, 1:] - corner).square() + (images[..., 1:, :-1] - corner).square()
    return (squared + 1e-6).pow(power).mean()


class IntensityPrior:
    """Penalizes brightness and contrast unlike those of the `public` images. A ReLU network leaves both ambiguous."""

    def __init__(self, public: Tensor) -> None:
        std, self.mean = torch.std_mean(_measure_intensity(public), dim=0, correction=0)
        self.std = std.clamp_min(0.03)

    def __call__(self, images: Tensor) -> Tensor:
        return ((_measure_intensity(images) - self.mean) / self.std).square().mean()


def _measure_intensity(images: Tensor) -> Tensor:
    pixels = images.flatten(1)
    mean = pixels.mean(1)
    variance = (pixels - mean[:, None]).square().sum(1) / (pixels.shape[1] - 1)  # `var_mean` is far slower
    return torch.stack([mean, (variance + 1e-8).sqrt()], dim=1)
