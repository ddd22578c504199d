"""The interface between generative priors and the attacks that search their latent space."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning import Fabric
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.transforms.functional import rgb_to_grayscale

from fedbench.tasks.classification import LabelledImages

TANH_RANGE = (-1.0, 1.0)


@dataclass(frozen=True)
class PriorContext:
    """The inputs for training or loading a prior.

    Attributes:
        public: The attacker's public images.
        classes: The number of classes in the dataset.
        cache: The cache directory.
        fabric: Provides the device.
    """

    public: LabelledImages
    classes: int
    cache: Path
    fabric: Fabric


class Prior(nn.Module):
    """Wraps a generator so that standard normal latents give images in [0, 1] with the public images' shape.

    Args:
        generator: Maps latents, and labels if `conditional` is set, to images of any size with 1 or 3 channels.
        latent: The number of latent values per image.
        context: Provides the public images' shape.
        conditional: Whether `generator` takes labels.
        output_range: The generator's values for black and white.
        chunk: The maximum number of images per call of `generator`.
    """

    def __init__(
        self,
        generator: nn.Module,
        latent: int,
        context: PriorContext,
        *,
        conditional: bool = False,
        output_range: Sequence[float] = (0.0, 1.0),
        chunk: int = 1024,
    ) -> None:
        super().__init__()
        self.generator, self.latent, self.conditional, self.chunk = generator, latent, conditional, chunk
        self.shape = tuple(context.public.images.shape[1:])
        self.black, self.white = output_range

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return one image for each row of `latents` and its entry of `labels`."""
        outputs = map(self.call_generator, latents.split(self.chunk), labels.split(self.chunk), strict=True)
        scaled = ((images - self.black) / (self.white - self.black) for images in outputs)
        return torch.cat([convert_images(images, self.shape).clamp(0, 1).contiguous() for images in scaled])

    def call_generator(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Like `forward`, but the images keep the generator's shape and range."""
        return self.generator(latents, labels) if self.conditional else self.generator(latents)


def convert_images(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Convert and resize grayscale or RGB `images` to `shape`, which is (channels, height, width)."""
    channels, *size = shape
    if images.shape[1] > channels:
        images = rgb_to_grayscale(images)
    if list(images.shape[2:]) != size:
        images = interpolate(images, size, mode="bilinear", antialias=True)
    return images.expand(-1, channels, -1, -1)
