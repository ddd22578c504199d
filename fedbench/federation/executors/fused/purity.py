"""Proving that one trace of a forward pass is valid for every later call.

The tracer sees each tensor operation, but not the Python around them. That Python is accepted only if it has no side
effects and can reach nothing but its arguments, the model's modules, constants, known torch functions and other such
code. The values that it can reach are collected, so a trace is valid for as long as they stay the same.
"""

import math
import os
from collections import ChainMap
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as module_globals
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fedbench.federation.executors.fused.bytecode import find_reads

LIBRARY_TYPES = frozenset({
    nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten, nn.Linear, nn.Conv2d, nn.MaxPool2d,
    nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Dropout,
})  # fmt: skip
NORMALIZATION_TYPE = (
    "fedbench.models.normalization",
    "NormalizedModel",
)  # by name, as this package must not import models
LIBRARY_DIRECTORIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3] / 'models'}{os.sep}")
# The tracer sees every call of these.
TORCH_FUNCTIONS = {
    torch: ("conv2d", "flatten", "reshape", "relu", "relu_", "sigmoid", "tanh"),
    functional: ("linear", "conv2d", "max_pool2d", "relu", "leaky_relu", "sigmoid", "tanh", "dropout"),
}
TENSOR_ATTRIBUTES = frozenset({
    "size", "dim", "shape", "ndim", "view", "reshape", "flatten", "add", "sub", "mul", "div",
    "relu", "relu_", "sigmoid", "tanh",
})  # fmt: skip
PURE_BUILTINS = (len, range, enumerate, zip, reversed, int, float, tuple, min, max, math.prod, ValueError, RuntimeError)
CONSTANT_TYPES = frozenset({NoneType, EllipsisType, bool, int, float, str})
# A user's class may define these. Any other special method, or override of nn.Module, runs outside `forward`.
OVERRIDABLE = frozenset({
    "forward", "extra_repr", "__init__", "__repr__", "__module__", "__doc__", "__dict__", "__weakref__",
    "__firstlineno__", "__static_attributes__", "__annotations__", "__annotate_func__", "__annotations_cache__",
    "__slotnames__", "__constants__",
})  # fmt: skip
MODULE_MEMBERS = frozenset(dir(nn.Module))
MODULE_STATE = frozenset(vars(nn.Module()))
MODULE_HOOKS = tuple(name for name in MODULE_STATE if name.endswith("_hooks"))
GLOBAL_HOOKS = tuple(name for name in vars(module_globals) if name.startswith("_global_") and name.endswith("_hooks"))


class _UnprovenError(Exception):
    pass


def describe_dependencies(model: nn.Module) -> list[object] | None:
    """Return all that training `model` depends on besides its batch, its mode and its trainable weights' values.

    Returns None unless that can be proven. Two descriptions compare equal only if none of it has changed.
    """
    try:
        return _PurityAnalysis(model).run()
    except _UnprovenError:
        return None


def describe_constant(value: Any) -> object:
    """Return a snapshot of `value`: a scalar, a tensor that needs no gradient, or a tuple of those."""
    if type(value) in CONSTANT_TYPES:
        return repr(value)
    if type(value) in (tuple, torch.Size):
        return tuple(map(describe_constant, value))
    _require_purity(type(value) in (Tensor, nn.Parameter) and not value.requires_grad and value.layout == torch.strided)
    content = value.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return value.dtype, value.shape, content.numpy().tobytes()


class _PurityAnalysis:
    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.description: list[object] = []
        self.functions: set[FunctionType] = set()
        self.attributes: set[str] = set()

    def run(self) -> list[object]:
        _require_purity(not any(getattr(module_globals, name) for name in GLOBAL_HOOKS))
        _require_purity(not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks))
        _require_purity(not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))
        self.torch_functions = [getattr(owner, name) for owner, names in TORCH_FUNCTIONS.items() for name in names]
        _require_purity(all(map(_is_library_code, [*self.torch_functions, nn.Module.__call__, nn.Module._call_impl])))
        for module in self.modules:
            self._visit_module(module)
        parameters = {id(value): value for module in self.modules for value in module._parameters.values()}.values()
        storages = [value.untyped_storage().data_ptr() for value in parameters if value is not None]
        _require_purity(len(set(storages)) == len(storages))
        return self.description

    def _visit_module(self, module: nn.Module) -> None:
        module_type, state = type(module), vars(module)
        _require_purity(not any(state[name] for name in MODULE_HOOKS) and MODULE_MEMBERS.isdisjoint(state))
        self.description += [module_type, id(module), [(name, id(child)) for name, child in module._modules.items()]]
        if module_type in LIBRARY_TYPES or (module_type.__module__, module_type.__qualname__) == NORMALIZATION_TYPE:
            _require_purity(_is_library_code(module_type.forward))
            for name in sorted(state.keys() - MODULE_STATE):
                value = state[name]
                self.description.append((name, describe_constant(tuple(value) if type(value) is list else value)))
        else:
            self._visit_class(module_type)
        for name, value in (module._parameters | module._buffers).items():
            if type(value) is nn.Parameter and value.requires_grad:
                _require_purity(not (value._backward_hooks or value._post_accumulate_grad_hooks or vars(value)))
                self.description.append((name, id(value), value.shape, value.dtype))
            else:
                self.description.append((name, describe_constant(value)))

    def _visit_class(self, module_type: type[nn.Module]) -> None:
        _require_purity(type(module_type) is type)
        for base in module_type.__mro__:
            if base not in (nn.Sequential, nn.Module, object):
                _require_purity(base not in LIBRARY_TYPES and not any(map(_is_reserved, vars(base))))
        forward = next(vars(base)["forward"] for base in module_type.__mro__ if "forward" in vars(base))
        if not (forward is nn.Sequential.forward and _is_library_code(forward)):
            self._visit_value(forward)

    def _visit_value(self, value: Any) -> None:
        if type(value) is staticmethod:
            value = value.__func__
        if any(value is known for known in (*self.torch_functions, *PURE_BUILTINS)):
            self.description.append(value)
        elif type(value) is FunctionType:
            self._visit_function(value)
        else:
            self.description.append(describe_constant(value))

    def _visit_function(self, function: FunctionType) -> None:
        self.description += [function, function.__code__]
        if function in self.functions:
            return
        self.functions.add(function)
        reads = find_reads(function.__code__)
        if reads is None or vars(function):
            raise _UnprovenError
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit_value(value)
        for variable, *attributes in reads.paths:
            value = _get_variable(function, variable)
            # A Python module is accepted only on the way to one of its members, and so never escapes this path.
            while attributes and isinstance(value, ModuleType):
                _require_purity(attributes[0] in vars(value))
                value = vars(value)[attributes.pop(0)]
            self._visit_value(value)
            for name in attributes:
                self._visit_attribute(name)
        for name in reads.attributes:
            self._visit_attribute(name)

    def _visit_attribute(self, name: str) -> None:
        """The receiver is unknown, so the attribute must be acceptable on every module that has it."""
        if name in self.attributes or name == "training":
            return
        self.attributes.add(name)
        _require_purity(not (_is_reserved(name) or name.startswith("__") or name in MODULE_STATE))
        is_known = name in TENSOR_ATTRIBUTES
        for module in self.modules:
            if name == "forward":  # `_visit_module` has covered it
                is_known = True
                continue
            is_known |= name in module._modules or name in module._parameters or name in module._buffers
            for owner in (module, *type(module).__mro__):
                if name in vars(owner):
                    is_known = True
                    self._visit_value(vars(owner)[name])
        _require_purity(is_known)


def _get_variable(function: FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        if name in cells:
            return cells[name].cell_contents
        return ChainMap(function.__globals__, getattr(function, "__builtins__"))[name]  # noqa: B009
    except KeyError, ValueError:  # it is not defined yet
        raise _UnprovenError from None


@cache
def _is_reserved(name: str) -> bool:
    return name not in OVERRIDABLE and (name in MODULE_MEMBERS or name.startswith("__"))


def _is_library_code(function: object) -> bool:
    """Return False if `function` is a monkeypatched replacement."""
    if type(function) is FunctionType:
        return function.__code__.co_filename.startswith(LIBRARY_DIRECTORIES)
    return type(function) is BuiltinFunctionType


def _require_purity(condition: bool) -> None:
    if not condition:
        raise _UnprovenError
