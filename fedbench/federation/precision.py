"""Mixed precision and `torch.compile` for the clients' loss. Each compiled graph is checked against eager execution.

Dynamo guards on the Python state that a graph depends on. The check works below it, on graphs alone, so it does not
call the model's own code an extra time.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedbench._internal.random_streams import Streams

TOLERANCE, AUTOCAST_TOLERANCE = 1e-2, 1e-1  # of a tensor's norm; rounding occasionally flips a ReLU
NORM_FLOOR = 1e-2  # of the largest norm: the gradient of a bias before a normalization is rounding error alone

Graph = Callable[..., Sequence[Any]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrecisionConfig:
    """Whether clients compute their loss under `bfloat16` autocast, and whether it is `compiled`."""

    bfloat16: bool = False
    compiled: bool = False

    def wrap_loss(self, loss: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
        """Return the function `loss` with these options applied on `device`."""
        loss = compile_verified(loss) if self.compiled else loss
        return torch.autocast(device.type, torch.bfloat16)(loss) if self.bfloat16 else loss


FULL_PRECISION = PrecisionConfig()


def compile_verified(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function`. A graph whose outputs or gradients differ from eager execution runs uncompiled."""
    from torch._dynamo import config

    # By default Dynamo ignores a hook that is added after the first call.
    return config.patch(skip_nnmodule_hook_guards=False)(torch.compile(function, backend=_build_verified_graph))


def compile_graph(graph: Any, example_inputs: list[Any]) -> Any:
    """Compile the FX `graph` for `example_inputs` with Inductor."""
    from torch import _inductor

    # The compiler would otherwise draw other dropout masks.
    return _inductor.compile(graph, example_inputs, {"fallback_random": True})


def _build_verified_graph(graph: Any, example_inputs: list[Any]) -> Graph:
    eager = copy.deepcopy(graph)  # the compiler rewrites its argument
    compiled, selected = compile_graph(graph, example_inputs), None

    def run_graph(*inputs: Any) -> Sequence[Any]:
        nonlocal selected
        if selected is None:
            selected = compiled if _graphs_agree(compiled, eager, inputs) else eager
            if selected is eager:
                log.warning("hardware.compile: a compiled graph does not match autograd, so it runs uncompiled")
        return selected(*inputs)

    return run_graph


def _graphs_agree(compiled: Graph, eager: Graph, inputs: Sequence[Any]) -> bool:
    is_autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    tolerance = AUTOCAST_TOLERANCE if is_autocast else TOLERANCE
    try:
        groups = zip(_evaluate_graph(compiled, inputs), _evaluate_graph(eager, inputs), strict=True)
        return all(_are_close(actual, expected, tolerance) for actual, expected in groups)
    except RuntimeError, ValueError:
        log.debug("The compiled graph could not be checked", exc_info=True)
        return False


def _evaluate_graph(graph: Graph, inputs: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the outputs and the gradients of their random projection. `graph` gets copies of the buffers."""
    from torch._dynamo.utils import clone_input

    def copy_input(value: Any) -> Any:
        if isinstance(value, nn.Parameter) and not value.requires_grad:  # frozen weights may fill the memory
            return value
        return clone_input(value) if isinstance(value, Tensor) else value

    copies = list(map(copy_input, inputs))
    with Streams(0).torch("verification"):
        outputs = [value for value in graph(*copies) if isinstance(value, Tensor)]
    leaves = [value for value in copies if isinstance(value, Tensor) and value.requires_grad]
    if not (leaves and (roots := [value for value in outputs if value.requires_grad])):
        return outputs, []
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(value.shape, generator=generator).to(value) for value in roots]
    return outputs, list(torch.autograd.grad(roots, leaves, directions, materialize_grads=True))


@torch.no_grad()
def _are_close(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    floor = NORM_FLOOR * max((value.float().norm().item() for value in expected), default=0.0)
    return all(
        left.equal(right) or (left.float() - right.float()).norm() <= tolerance * right.float().norm().clamp_min(floor)
        for left, right in zip(actual, expected, strict=True)
    )
