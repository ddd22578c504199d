"""Counting the arithmetic in matrix products and convolutions, and measuring the machine's rate of it."""

import timeit
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

SIDE = 1024


def count_flops(work: Callable[[], object]) -> int:
    """Return the number of floating-point operations that `work` executes."""
    aten: Any = torch.ops.aten
    in_place = {aten.baddbmm_: flop_registry[aten.baddbmm], aten.addmm_: flop_registry[aten.addmm]}
    for formula in in_place.values():
        formula._get_raw = True
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


@cache
def measure_matmul_rate(threads: int, device: str) -> float:
    """Return the float32 operations per second on `device` with `threads`."""
    before, side = torch.get_num_threads(), SIDE * (1 if device == "cpu" else 8)
    torch.set_num_threads(threads)
    matrix = torch.rand(side, side, device=device)
    seconds = min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=20))
    torch.set_num_threads(before)
    return 2 * side**3 / seconds
