"""The subprocess's side of the timing protocol. It may run in a peer's environment, and so imports only torch."""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

SIGNAL = "elapsed:"


def load_workload() -> dict[str, Any]:
    """Return the workload, merged with this implementation's settings."""
    work, settings = (torch.load(path, weights_only=False, mmap=True) for path in sys.argv[1:3])
    torch.set_num_threads(settings.get("threads", 1))
    torch.set_flush_denormal(True)
    return work | settings


def iter_repetitions() -> Iterator[int]:
    """Wait for each repetition, and report how long the loop's body took."""
    print(SIGNAL, 0, flush=True)
    for number, _ in enumerate(sys.stdin):
        started = time.perf_counter()
        yield number
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(SIGNAL, time.perf_counter() - started, flush=True)


def get_peak_memory() -> int:
    """Return the peak in bytes. `getrusage` would count the memory of the process that started this one."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def save_outputs(**outputs: Any) -> None:
    """Save `outputs` and the peak memory for the parent process."""
    torch.save(outputs | {"peak": get_peak_memory()}, sys.argv[3])
