"""A probabilistic surrogate gradient for ReLU and max pooling.

The forward pass is exact, and the backward pass weights each unit by the probability that it was active for the true
image. Each unit also has a free offset, so the update can determine its state before the candidate image does.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from fedbench._internal.interception import Handlers, override_operations
from fedbench.gradients.surrogate_relu import POOLING_PADDING, GateOverrides, SurrogateGradient, apply_surrogate_relu
from fedbench.gradients.windows import Windows


class SoftGates(GateOverrides):
    """Surrogate gradients for the gates of `model`, scaled by how much their inputs vary over the `probes` images.

    Attributes:
        offsets: The tensors to optimize, in log-odds, one per gate. The first pass creates them.
    """

    def __init__(self, model: nn.Module, probes: Tensor) -> None:
        self.offsets: list[Tensor] = []
        self._statistics = _GateStatistics()
        self._softness, self._gate_index = 1.0, 0
        with torch.no_grad(), override_operations(self._statistics.get_handlers()):
            model(probes)

    def start_pass(self, softness: float) -> Handlers:
        """Return the handlers for one pass. `softness` is the uncertainty of a gate's input, in standard deviations."""
        self._softness, self._gate_index = softness, 0
        return self.get_handlers()

    def apply_relu(self, inputs: Tensor, slope: float) -> Tensor:
        probabilities = self._compute_log_odds(inputs, self._get_input_std()).sigmoid()
        slopes = slope + (1 - slope) * probabilities if slope else probabilities
        return apply_surrogate_relu(inputs, slope, torch.mul, slopes)

    def apply_max_pool(self, inputs: Tensor, windows: Windows) -> Tensor:
        patches = windows.gather_patches(inputs, POOLING_PADDING)
        probabilities = self._compute_log_odds(patches, self._get_input_std().flatten()).softmax(2)
        maxima = SurrogateGradient.apply(patches, partial(torch.amax, dim=2), _distribute_gradient, probabilities)
        return windows.to_feature_maps(maxima)

    def _get_input_std(self) -> Tensor:
        stds = self._statistics.input_stds
        return stds[self._gate_index % len(stds)]  # a pass may run the model several times

    def _compute_log_odds(self, inputs: Tensor, std: Tensor) -> Tensor:
        if len(self.offsets) == self._gate_index:
            self.offsets.append(torch.zeros_like(inputs, requires_grad=True))
        self._gate_index += 1
        return torch.addcmul(self.offsets[self._gate_index - 1], inputs, (std * self._softness).reciprocal())


def _distribute_gradient(upstream: Tensor, probabilities: Tensor) -> Tensor:
    return upstream[:, :, None] * probabilities


class _GateStatistics(GateOverrides):
    """Records the standard deviation over images of each gate's input, per channel, in execution order."""

    def __init__(self) -> None:
        self.input_stds: list[Tensor] = []

    def apply_relu(self, inputs: Tensor, slope: float) -> Tensor:
        variance = inputs.var(0, correction=0)
        variance = variance.mean((1, 2), keepdim=True) if inputs.ndim == 4 else variance
        self.input_stds.append((variance + 0.1 * variance.mean() + 1e-12).sqrt())
        return leaky_relu(inputs, slope)

    def apply_max_pool(self, inputs: Tensor, windows: Windows) -> Tensor:
        return windows.to_feature_maps(windows.gather_patches(self.apply_relu(inputs, 1.0), POOLING_PADDING).amax(2))
