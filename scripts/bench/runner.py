"""Timing implementations in interleaved repetitions, so that drift in the machine's speed affects them equally."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench.flops import count_flops
from bench.protocol import SIGNAL, get_peak_memory

RESET_PEAK = "5"  # the command for /proc/self/clear_refs
# glibc otherwise returns each large block to the system, which slows the peers by up to a third.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


@dataclass(frozen=True)
class Implementation:
    """A `module` to run with its `settings`, under `peer_python` if it needs a peer's environment."""

    module: str
    settings: dict[str, Any] = field(default_factory=dict)
    peer_python: Path | None = None


@dataclass(frozen=True)
class Measurement:
    """The median `seconds`, `peak` bytes over all processes, and `outputs` of an implementation with `settings`."""

    settings: dict[str, Any]
    seconds: float
    peak: int
    outputs: dict[str, Any]


def time_in_subprocesses(
    work: dict[str, Any], implementations: Sequence[Implementation], repetitions: int, warm_ups: int = 1
) -> list[Measurement]:
    """Time each of `implementations` on `work` in its own processes, for `repetitions` after `warm_ups`."""
    with TemporaryDirectory() as name, ExitStack() as stack:
        torch.save(work | {"scratch": name}, job := Path(name, "work.pt"))
        groups = [_ProcessGroup(each, job, Path(name, str(index)), stack) for index, each in enumerate(implementations)]
        for group in groups:
            group.wait()
        times = [[group.run_repetition() for group in groups] for _ in range(warm_ups + repetitions)][warm_ups:]
        return [
            group.collect_measurement(median(seconds))
            for group, seconds in zip(groups, zip(*times, strict=True), strict=True)
        ]


class _ProcessGroup:
    def __init__(self, implementation: Implementation, job: Path, directory: Path, stack: ExitStack) -> None:
        self.implementation, size = implementation, implementation.settings.get("processes", 1)
        directory.mkdir()
        torch.save(implementation.settings, settings := directory / "settings.pt")
        threads = str(implementation.settings.get("threads", 1))
        shared = os.environ | {"OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(_get_import_paths())}
        shared |= (KEEP_MEMORY if implementation.peer_python else {}) | (
            _build_torchrun_environment(size) if size > 1 else {}
        )
        self.log, self.results = directory / "log", [directory / f"{rank}.pt" for rank in range(size)]
        command = [implementation.peer_python or sys.executable, "-m", implementation.module, job, settings]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        pipes["stderr"] = stack.enter_context(self.log.open("w"))
        self.processes: list[Any] = []
        for rank, result in enumerate(self.results):
            process = subprocess.Popen([*command, result], env=shared | {"RANK": str(rank)}, **pipes)
            self.processes.append(stack.enter_context(process))
            stack.callback(process.kill)

    def run_repetition(self) -> float:
        for process in self.processes:
            process.stdin.write("\n")
        return self.wait()

    def wait(self) -> float:
        replies = [next((line for line in each.stdout if line.startswith(SIGNAL)), "") for each in self.processes]
        if not all(replies):
            raise SystemExit(f"{self.implementation.module} failed:\n{self.log.read_text()}")
        return max(float(line.removeprefix(SIGNAL)) for line in replies)

    def collect_measurement(self, seconds: float) -> Measurement:
        for process in self.processes:
            process.stdin.close()
        if any(process.wait() for process in self.processes):
            raise SystemExit(f"{self.implementation.module} failed:\n{self.log.read_text()}")
        outputs = [torch.load(path, weights_only=False) for path in self.results]
        return Measurement(self.implementation.settings, seconds, sum(each["peak"] for each in outputs), outputs[0])


def _get_import_paths() -> list[str]:
    return [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]


def _build_torchrun_environment(size: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    return address | {"TORCHELASTIC_RUN_ID": "bench", "WORLD_SIZE": str(size)}


def time_in_process(
    plain: Callable[[], object], fast: Callable[[], object], repetitions: int = 3
) -> tuple[Measurement, Measurement]:
    """Time `plain` and `fast` on one thread for `repetitions`. The warm-up call gives each one's output `result`."""
    torch.set_num_threads(1)
    timings = [[_time_call(variant) for variant in (plain, fast)] for _ in range(1 + repetitions)]
    measurements = []
    for first, *rest in zip(*timings, strict=True):
        seconds, peaks, _ = zip(*rest, strict=True)
        measurements.append(Measurement({}, median(seconds), max(peaks), {"result": first[2]}))
    measurements[1].outputs["operations"] = count_flops(fast)
    return measurements[0], measurements[1]


def _time_call(variant: Callable[[], object]) -> tuple[float, int, object]:
    Path("/proc/self/clear_refs").write_text(RESET_PEAK)
    started = time.perf_counter()
    result = variant()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, get_peak_memory(), result
