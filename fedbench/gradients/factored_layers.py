"""Dense, convolution and batch normalization layers that record the factors of their weight gradients.

A weight gradient is the sum of (output gradient) x (input) over images and positions. Given both factors, one pass
serves many candidate batches, and a large gradient can be compared with a target without being materialized.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from fedbench._internal.interception import Handlers, to_pair
from fedbench.gradients.windows import Windows, get_windows
from fedbench.gradients.winograd import WinogradConvolution, is_winograd_faster, transform_kernel

MIN_UNROLL_BATCH_SIZE = 8  # from this many images, arithmetic costs more than reading the weights
MAX_MATMUL_ROWS = 64  # up to this many images x positions, a matrix product is faster than the convolution kernels


def apply_linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ matrix.T + bias`. Many rows use oneDNN's 1 x 1 convolution, twice as fast on some CPUs."""
    flat = rows.reshape(-1, rows.shape[-1])
    if len(flat) <= MAX_MATMUL_ROWS or not flat.is_cpu:
        return functional.linear(rows, matrix, bias)
    maps = torch.conv2d(flat[None, :, None].permute(0, 3, 1, 2), matrix[:, None, None].permute(0, 3, 1, 2), bias)
    return maps.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


@dataclass(frozen=True)
class LayerCapture:
    """One call of a dense, convolution or batch normalization layer.

    Attributes:
        weight_name: The name of the layer's weight.
        bias_name: The name of its bias, or None if it has none that is captured.
        inputs: Its input.
        output: Its output's edge in the autograd graph, which stays valid after in-place operations.
        windows: A convolution's sliding windows.
        patches: A convolution's gathered input, if the forward pass computed it.
        normalization: A batch normalization's mean and inverse standard deviation.
    """

    weight_name: str
    bias_name: str | None
    inputs: Tensor
    output: GradientEdge
    windows: Windows | None = None
    patches: Tensor | None = None
    normalization: tuple[Tensor | float, Tensor | float] | None = None

    def get_input_rows(self, candidate_count: int) -> Tensor:
        """Return the input as `candidate_count` x (images * positions) x features."""
        if self.windows is None:
            return self.to_rows(self.inputs, candidate_count)
        patches = self.windows.gather_patches(self.inputs) if self.patches is None else self.patches
        return patches.reshape(candidate_count, -1, patches.shape[2] * patches.shape[3])

    def to_rows(self, values: Tensor, candidate_count: int) -> Tensor:
        """Convert `values`, shaped like the input or output, to `candidate_count` x (images * positions) x channels."""
        if self.normalization or self.windows:
            values = values.movedim(1, -1)
        return values.reshape(candidate_count, -1, values.shape[-1])

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Convert `weight`, or its gradient, to the layout of (output rows).T @ (input rows)."""
        return self.windows.flatten_kernel(weight) if self.windows and weight.ndim > 2 else weight


class FactoredLayers:
    """Operation handlers that record a `LayerCapture` for each layer, and treat its parameters as constants.

    Args:
        parameters: The parameters to capture, by name. Their values must not change.

    Attributes:
        captures: The layers that have run in the current pass, in execution order.
        is_factored: If false, layers run torch's own operations and are only recorded.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.names = {id(value): name for name, value in parameters.items()}
        self.captures: list[LayerCapture] = []
        self.is_factored = True
        self._candidate_count = 1
        self._cache: dict[object, Any] = {}

    def start_pass(self, candidate_count: int) -> Handlers:
        """Return the handlers for one forward pass over `candidate_count` concatenated batches."""
        self.captures, self._candidate_count = [], candidate_count
        handlers: Handlers = {torch.conv2d: self._handle_conv2d, functional.linear: self._handle_linear}
        return {**handlers, functional.batch_norm: self._handle_batch_norm} if self.is_factored else handlers

    def _record(self, weight: Tensor, bias: Tensor | None, inputs: Tensor, output: Tensor, **details: Any) -> Tensor:
        names = self.names[id(weight)], self.names.get(id(bias))
        self.captures.append(LayerCapture(*names, inputs, get_gradient_edge(output), **details))
        return output

    def _can_capture(self, inputs: Tensor, weight: Tensor | None) -> bool:
        return torch.is_grad_enabled() and inputs.requires_grad and id(weight) in self.names

    def _detach_captured(self, parameter: Any) -> Any:
        return parameter.detach() if id(parameter) in self.names else parameter

    def _get_cached(self, key: object, build: Callable[[], Tensor]) -> Tensor:
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _handle_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._can_capture(input, weight):
            return functional.linear(input, weight, bias)
        if not self.is_factored:
            return self._record(weight, bias, input, functional.linear(input, weight, bias)).clone()
        rows = functional.linear(input.reshape(-1, input.shape[-1]), weight.detach(), self._detach_captured(bias))
        self._record(weight, bias, input, rows)
        return rows if input.ndim == 2 else rows.view(*input.shape[:-1], -1)

    def _handle_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if self.is_factored and padding == "valid":
            padding = 0
        elif self.is_factored and padding == "same" and weight.shape[2] % 2 and weight.shape[3] % 2:
            padding = (torch.tensor(weight.shape[2:]) // 2 * torch.tensor(dilation)).tolist()
        if groups > 1 or isinstance(padding, str) or input.ndim != 4 or not self._can_capture(input, weight):
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        geometry = stride, padding, dilation
        windows = get_windows(input, weight.shape[2:], *geometry)
        if not self.is_factored:
            return self._record(weight, bias, input, torch.conv2d(input, weight, bias, *geometry), windows=windows)

        (position_count, tap_count), offset = windows.indices.shape, self._detach_captured(bias)
        if len(input) >= MIN_UNROLL_BATCH_SIZE and (pixel_count := input.shape[2] * input.shape[3]) < tap_count:
            # Most taps read padding, so one dense layer over the whole feature map takes fewer operations.
            key = (id(weight), windows, pixel_count)
            matrix = self._get_cached(key, lambda: windows.unroll_kernel(weight.detach(), pixel_count))
            rows = apply_linear(input.movedim(1, 3).flatten(1), matrix).view(-1, len(weight))
            rows = rows.clone() if bias is None else rows + offset
            return windows.to_feature_maps(self._record(weight, bias, input, rows, windows=windows))
        if len(input) * position_count > MAX_MATMUL_ROWS and tap_count == weight.shape[2] * weight.shape[3]:
            kernel = self._get_cached(id(weight), lambda: weight.detach().contiguous(memory_format=torch.channels_last))
            return self._record(weight, bias, input, self._convolve(input, kernel, offset, geometry), windows=windows)
        matrix = self._get_cached((id(weight), windows), lambda: windows.flatten_kernel(weight.detach()).contiguous())
        patches = windows.gather_patches(input)
        rows = apply_linear(patches.view(len(input) * position_count, -1), matrix, offset)
        return windows.to_feature_maps(self._record(weight, bias, input, rows, windows=windows, patches=patches))

    def _convolve(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
        # Winograd's rounding error is larger. That is harmless for ranking candidates, but not for solving one exactly.
        is_population = self._candidate_count > 1 and all(to_pair(size) == [1, 1] for size in geometry)
        if not (is_population and is_winograd_faster(inputs, kernel)):
            return torch.conv2d(inputs, kernel, bias, *geometry)
        transformed_kernel = self._get_cached((id(kernel), "winograd"), lambda: transform_kernel(kernel))
        output = WinogradConvolution.apply(inputs, kernel, transformed_kernel)
        return output if bias is None else output + bias[:, None, None]

    def _handle_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:  # each candidate has its own batch statistics
            batches = input.unflatten(0, (self._candidate_count, -1))
            variance, center = torch.var_mean(batches, (1, *range(3, batches.ndim)), correction=0, keepdim=True)
            input = ((batches - center) * (variance + eps).rsqrt()).flatten(0, 1)
        if is_captured := self._can_capture(input, weight):
            gain, offset = weight.detach(), self._detach_captured(bias)
        else:
            gain, offset = input.new_ones(input.shape[1]) if weight is None else weight, bias
        is_constant = is_captured and not (offset is not None and offset.requires_grad)
        if (key := (id(weight), training, is_constant)) not in self._cache or not is_constant:
            mean, inverse_std = (0.0, 1.0) if training else (running_mean, (running_var + eps).rsqrt())
            scale, shape = inverse_std * gain, (-1, *[1] * (input.ndim - 2))
            shift = (0.0 if offset is None else offset) - mean * scale
            self._cache[key] = shift.view(shape), scale.view(shape), (mean, inverse_std)
        shift, scale, normalization = self._cache[key]
        output = torch.addcmul(shift, input, scale)
        return self._record(weight, bias, input, output, normalization=normalization) if is_captured else output
