"""A wrapper that gives every image classifier the same input range and output type."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class NormalizedModel(nn.Module):
    """Takes images in [0, 1], calls `network` on (images - `mean`) / `std`, and returns its logits as a tensor."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        # Not part of the state, so they are never sent in an update.
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # Three means broadcast a grayscale image over three channels.
        return _extract_logits(self.network((images - self.mean) / self.std))


def _extract_logits(output: Any) -> Any:
    """Unwrap an output with a `logits` attribute or key. `validate_classifier` reports any other non-tensor."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)
