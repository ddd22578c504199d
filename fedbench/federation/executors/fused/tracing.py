"""Tracing a model's forward pass into a sequence of layers that the fused executor supports."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbench._internal.interception import Operation, OperationInterceptor, to_pair
from fedbench.federation.executors.fused.convolutions import Convolution
from fedbench.federation.executors.fused.layers import Activation, Flatten, Layer, MaxPool, aten
from fedbench.federation.executors.fused.purity import describe_constant, describe_dependencies
from fedbench.federation.executors.fused.trainable_layers import Bias, Dense, TrainableLayer
from fedbench.federation.messages import get_persistent_buffers, get_trainable_parameters

Shape = tuple[int, ...]

ARITHMETIC = {Tensor.add, Tensor.sub, Tensor.mul, Tensor.div}
RESHAPES: set[Operation] = {Tensor.flatten, torch.flatten, Tensor.view, Tensor.reshape, torch.reshape}
SHAPE_QUERIES = {
    Tensor.size,
    Tensor.dim,
    Tensor.__len__,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim")),
}
RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
SATURATING_ACTIVATIONS: dict[Operation, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid], (torch.sigmoid_, aten.sigmoid_backward)),
    **dict.fromkeys([torch.tanh, Tensor.tanh], (torch.tanh_, aten.tanh_backward)),
}


@dataclass
class Chain:
    """A traced model.

    Attributes:
        scaling: The arithmetic operations applied to the images, each with its constant operand.
        layers: The layers that follow, in execution order.
    """

    scaling: list[tuple[Callable[..., Tensor], Any]] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    def describe(self) -> object:
        """Return a value that is equal for two chains only if they compute the same function."""
        return [(operation, describe_constant(value)) for operation, value in self.scaling], repr(self.layers)


class _UnsupportedModel(BaseException):
    """Not an Exception, which the model's own code might catch."""


def trace_chain(model: nn.Module, batch: Tensor, batch_sizes: Iterable[int] = ()) -> Chain | None:
    """Trace `model` in its current mode. None unless it is a chain of supported layers that uses each weight once.

    The chain must be the same for `batch`'s size, for 1 and 2, and for all of `batch_sizes`. It holds for those sizes
    for as long as `describe_dependencies(model)` stays the same. A model without such a description is never called.
    """
    if get_persistent_buffers(model) or batch.ndim != 4 or describe_dependencies(model) is None:
        return None
    try:
        model = copy.deepcopy(model)
        dependencies = describe_dependencies(model)
        sizes = {1, 2, len(batch), *batch_sizes}
        chain, *others = (_Tracer(model, batch.new_zeros(size, *batch.shape[1:])).run() for size in sizes)
        _require_support(describe_dependencies(model) == dependencies)
        _require_support(all(other.describe() == chain.describe() for other in others))
    except _UnsupportedModel, Exception:  # if the error is the model's own, autograd raises it again
        return None
    names = sorted(layer.name for layer in chain.layers if isinstance(layer, TrainableLayer))
    return chain if names == sorted(get_trainable_parameters(model)) else None


class _Tracer:
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.model, self.activation, self.chain = model, images, Chain()
        self.names = {id(value): name for name, value in get_trainable_parameters(model).items()}

    def run(self) -> Chain:
        with torch.enable_grad(), OperationInterceptor(lambda operation: partial(self._trace_call, operation)):
            logits = self.model(self.activation)
        _require_support(logits is self.activation and logits.ndim == 2)
        return self.chain

    def _trace_call(self, operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
        if operation in SHAPE_QUERIES:
            return operation(*args, **kwargs)
        # Gradients are off inside a custom autograd function, whose backward pass could be anything.
        _require_support(bool(args) and args[0] is self.activation and torch.is_grad_enabled())
        record_layer, previous = self._get_recorder(operation), self.activation
        self.activation = operation(*args, **kwargs)
        _require_support(isinstance(self.activation, Tensor) and self.activation.dtype == previous.dtype)
        _require_support(self.activation.shape[:1] == previous.shape[:1])
        record_layer(tuple(self.activation.shape[1:]), *args, **kwargs)
        return self.activation

    def _get_recorder(self, operation: Operation) -> Callable[..., None]:
        if operation in ARITHMETIC:
            return lambda shape, *args, **options: self._add_scaling(operation, *args, **options)
        if operation in RELUS:
            relu = torch.relu_, aten.threshold_backward, (), (0,)
            return lambda shape, *_, **__: self._add_layer(Activation(shape, *relu))
        if operation in SATURATING_ACTIVATIONS:
            return lambda shape, _: self._add_layer(Activation(shape, *SATURATING_ACTIVATIONS[operation]))
        recorders: dict[Operation, Callable[..., None]] = {
            functional.linear: self._add_dense,
            torch.conv2d: self._add_convolution,
            functional.max_pool2d: self._add_max_pool,
            functional.leaky_relu: self._add_leaky_relu,
            functional.dropout: self._check_dropout,
            **dict.fromkeys(RESHAPES, self._add_flatten),
        }
        _require_support(operation in recorders)
        return recorders[operation]

    def _add_layer(self, layer: Layer) -> None:
        # Activations work in place, so a second would overwrite the output that the first saves.
        earlier = [other for other in self.chain.layers if isinstance(other, Activation | TrainableLayer)]
        _require_support(not (earlier and isinstance(earlier[-1], Activation) and isinstance(layer, Activation)))
        self.chain.layers.append(layer)

    def _get_name(self, parameter: Tensor) -> str:
        _require_support(id(parameter) in self.names)
        return self.names[id(parameter)]

    def _add_scaling(self, operation: Callable[..., Tensor], input: Tensor, other: Any = None, **options: Any) -> None:
        is_constant = not isinstance(other, Tensor) or (other.shape[:-3].numel() == 1 and not other.requires_grad)
        _require_support(other is not None and is_constant and not options and not self.chain.layers)
        self.chain.scaling.append((operation, other))

    def _add_dense(self, shape: Shape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        _require_support(input.ndim == 2)
        self._add_layer(Dense(shape, self._get_name(weight), input.shape[1]))
        self._add_bias(shape, bias)

    def _add_convolution(
        self,
        shape: Shape,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        kernel = list(weight.shape[2:])
        if isinstance(padding, str):
            _require_support(padding == "valid" or all(side % 2 for side in kernel))
            padding = [side // 2 * (padding == "same") for side in kernel]
        _require_support(input.ndim == 4 and groups == 1 and to_pair(dilation) == [1, 1])
        self._add_layer(
            Convolution(shape, self._get_name(weight), input.shape[1], kernel, to_pair(stride), to_pair(padding))
        )
        self._add_bias(shape, bias)

    def _add_bias(self, shape: Shape, bias: Tensor | None) -> None:
        if bias is not None:
            _require_support(bias.shape == shape[:1])
            self._add_layer(Bias(shape, self._get_name(bias)))

    def _add_max_pool(
        self,
        shape: Shape,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        _require_support(to_pair(dilation) == [1, 1] and not ceil_mode)
        # A bias or an activation commutes with max pooling, and is cheaper after it.
        layers, index = self.chain.layers, len(self.chain.layers)
        while index and isinstance(layers[index - 1], Bias | Activation):
            index -= 1
            layers[index] = replace(layers[index], shape=shape)
        layers.insert(index, MaxPool(shape, to_pair(kernel_size), to_pair(stride or kernel_size), to_pair(padding)))

    def _add_leaky_relu(self, shape: Shape, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> None:
        _require_support(negative_slope >= 0)
        slope = negative_slope
        self._add_layer(Activation(shape, functional.leaky_relu_, aten.leaky_relu_backward, (slope,), (slope, True)))

    def _check_dropout(self, shape: Shape, input: Tensor, p: float = 0.5, training: bool = True, **_: Any) -> None:
        _require_support(not (p and training))

    def _add_flatten(self, shape: Shape, input: Tensor, *_: Any, **__: Any) -> None:
        _require_support(len(shape) == 1)
        if input.ndim == 4:
            self._add_layer(Flatten(shape))


def _require_support(condition: bool) -> None:
    if not condition:
        raise _UnsupportedModel
