"""Recording the inputs and outputs of a model's layers during a forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbench._internal.interception import Handlers, override_operations


class LayerCall(NamedTuple):
    """The first `input` and the `output` of one call of the module `layer`."""

    input: Tensor
    output: Tensor
    layer: nn.Module


@contextmanager
def capture_calls(*layers: nn.Module, differentiable: bool = False) -> Iterator[list[LayerCall]]:
    """Yield a list to which every call of `layers` inside the context is appended.

    Args:
        layers: The modules to record.
        differentiable: Whether gradients will be taken with respect to the recorded outputs. They then require
            gradients even in a frozen model, and in-place activations do not overwrite them.
    """
    calls: list[LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append(LayerCall(inputs[0], output, layer))
        return output.requires_grad_().clone() if differentiable else output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_call))
        yield calls


class _StopForward(Exception):
    """Ends a forward pass early."""


def capture_inputs(model: nn.Module, weight_names: Sequence[str], images: Tensor) -> list[Tensor]:
    """Run `model` on `images` only as far as needed, and return the input of the layer of each of `weight_names`."""
    if not weight_names:
        return []
    names, inputs = {id(model.get_parameter(name)): name for name in weight_names}, {}

    def record_input(operation: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs.update({names[id(value)]: input for value in (*args, *kwargs.values()) if id(value) in names})
        if len(inputs) == len(names):
            raise _StopForward
        return operation(input, *args, **kwargs)

    operations = (torch.conv2d, functional.linear, functional.batch_norm)
    handlers: Handlers = {operation: partial(record_input, operation) for operation in operations}
    with suppress(_StopForward), override_operations(handlers):
        model(images)
    return [inputs[name] for name in weight_names]
