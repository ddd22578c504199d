"""The layers without parameters.

Feature maps are clients x H x W x batch x C, and vectors are clients x batch x features.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

aten: Any = torch.ops.aten


@dataclass
class Layer:
    """A layer of every client in a stack. `forward` and `backward` may overwrite their argument.

    Attributes:
        shape: The shape of the output for one example, in the model's layout.
    """

    shape: tuple[int, ...]

    def count_elements(self, batch_size: int) -> int:
        """Return the number of tensor elements kept for one client during a step on `batch_size` examples."""
        return batch_size * math.prod(self.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the output for `inputs`, and keep what the next `backward` needs."""
        raise NotImplementedError

    def backward(self, grad: Tensor) -> Tensor:
        """Return the gradient at the input, given `grad` at the output."""
        raise NotImplementedError


@dataclass
class Activation(Layer):
    """A non-decreasing in-place `function`, whose `backward_function` needs only its output. Each has its arguments."""

    function: Callable[..., Tensor]
    backward_function: Callable[..., Tensor]
    arguments: tuple[float, ...] = ()
    backward_arguments: tuple[float | bool, ...] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        self._outputs = self.function(inputs, *self.arguments)
        return self._outputs

    def backward(self, grad: Tensor) -> Tensor:
        return self.backward_function(grad, self._outputs, *self.backward_arguments, grad_input=grad)


@dataclass
class MaxPool(Layer):
    """Max pooling by `kernel`, `stride` and `padding`. The batch is folded into the channels to vectorize better."""

    kernel: list[int]
    stride: list[int]
    padding: list[int]

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = _fold_batch(inputs)
        outputs, self._indices = max_pool2d(self._inputs, self.kernel, self.stride, self.padding, return_indices=True)
        return self._unfold_batch(outputs)

    def backward(self, grad: Tensor) -> Tensor:
        window = (self.kernel, self.stride, self.padding, [1, 1], False)
        arguments = (_fold_batch(grad), self._inputs, *window, self._indices)
        input_grad = aten.max_pool2d_with_indices_backward(*arguments, grad_input=self._inputs)
        del self._inputs, self._indices  # so that the next step reuses their memory
        return self._unfold_batch(input_grad)

    def _unfold_batch(self, image: Tensor) -> Tensor:
        return image.movedim(1, 3).unflatten(3, (-1, self.shape[0]))


def _fold_batch(maps: Tensor) -> Tensor:
    return maps.contiguous().flatten(3).movedim(3, 1)


class Flatten(Layer):
    """Converts feature maps to vectors."""

    def forward(self, inputs: Tensor) -> Tensor:
        images = inputs.permute(0, 3, 4, 1, 2)
        self._input_shape = images.shape
        return images.flatten(2)

    def backward(self, grad: Tensor) -> Tensor:
        return to_map_layout(grad.view(self._input_shape)).contiguous()


def to_map_layout(images: Tensor) -> Tensor:
    """Return a view of `images`, which are clients x batch x C x H x W, in the layout of feature maps."""
    return images.permute(0, 3, 4, 1, 2)
