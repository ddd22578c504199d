"""Intercepting the torch operations that a model calls, whether through modules, functions or tensor methods."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Operation = Callable[..., Any]
Handlers = dict[Operation, Operation]
Size = int | Sequence[int]  # a kernel size, stride, padding or dilation, as torch accepts it


class OperationInterceptor(TorchFunctionMode):
    """A context in which each torch operation is replaced by `get_handler(operation)`.

    Operations that a handler calls are not intercepted.
    """

    def __init__(self, get_handler: Callable[[Operation], Operation]) -> None:
        super().__init__()
        self.get_handler = get_handler

    def __torch_function__(
        self, func: Operation, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.get_handler(func)(*args, **(kwargs or {}))


def override_operations(handlers: Handlers) -> OperationInterceptor:
    """Return a context in which each operation that is a key of `handlers` is replaced by its value."""
    # A handler may return a different memory layout than the model's calls of `view` require.
    overrides: Handlers = {Tensor.view: _view_or_reshape, **handlers}
    return OperationInterceptor(lambda operation: overrides.get(operation, operation))


def to_pair(size: Size) -> list[int]:
    """Return `size` as [height, width]."""
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]


def _view_or_reshape(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if "dtype" in kwargs or (args and isinstance(args[0], torch.dtype)):
        return input.view(*args, **kwargs)
    return input.reshape(*args, *kwargs.values())
