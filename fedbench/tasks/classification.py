"""Image classification."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedbench.tasks.base import Task

INFERENCE_BATCH_SIZE = 256


@dataclass(frozen=True)
class LabelledImages:
    """`images`, N x C x H x W with values in [0, 1], and their N class indices in `labels`."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | np.ndarray | slice) -> LabelledImages:
        return LabelledImages(self.images[index], self.labels[index])

    def to(self, device: torch.device | str) -> LabelledImages:
        return LabelledImages(self.images.to(device), self.labels.to(device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    @classmethod
    def join(cls, parts: Sequence[LabelledImages]) -> LabelledImages:
        return cls(torch.cat([part.images for part in parts]), torch.cat([part.labels for part in parts]))


@torch.no_grad()
def predict_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Put `model` in evaluation mode and return its outputs for `images`."""
    model.eval()
    return torch.cat([model(batch) for batch in images.split(INFERENCE_BATCH_SIZE)])


class Classification(Task):
    """Cross-entropy on `LabelledImages`. The quality metric is `accuracy`."""

    input_type = "images"

    def loss(self, model: nn.Module, batch: LabelledImages) -> Tensor:
        return cross_entropy(model(batch.images), batch.labels)

    def compute_per_example_loss(self, model: nn.Module, data: LabelledImages) -> Tensor:
        return cross_entropy(model(data.images), data.labels, reduction="none")

    def evaluate(self, model: nn.Module, data: LabelledImages) -> dict[str, Tensor]:
        return {"accuracy": predict_logits(model, data.images).argmax(1) == data.labels}
