"""Allocation of one machine's cores and GPUs to a sweep's workers."""

import os
import time
from functools import cache
from itertools import cycle
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from fedbench._internal.hardware import NO_GPU, Hardware
from fedbench.errors import UserError

POLL_SECONDS = 0.01


def count_workers(hardware: Hardware) -> int:
    """Return how many jobs run concurrently: `hardware.workers`, or else as many as the cores or GPUs allow."""
    from joblib import cpu_count  # respects a container's limits, and is slow to import

    if hardware.jobs_per_gpu:
        capacity = len(_list_visible_gpus()) * hardware.jobs_per_gpu
    else:
        capacity = cpu_count() // (hardware.threads or 1)
    return hardware.workers or max(capacity // hardware.processes, 1)


def build_worker_environment(hardware: Hardware, sweep_directory: Path) -> dict[str, str]:
    """Return the environment variables that assign GPUs to this worker's jobs. Joblib divides the CPU threads.

    Args:
        hardware: The job's `hardware` settings.
        sweep_directory: The directory in which workers lock their slots.
    """
    if not hardware.jobs_per_gpu:
        return {}
    gpus, (slot, _) = _list_visible_gpus(), _acquire_slot(sweep_directory / ".slots", count_workers(hardware))
    assigned = (gpus[(slot * hardware.processes + rank) % len(gpus)] for rank in range(hardware.processes))
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(assigned))}


def _list_visible_gpus() -> list[str]:
    import torch

    if not (gpu_count := torch.cuda.device_count()):
        raise UserError(NO_GPU)
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in names.split(",")][:gpu_count] if names else list(map(str, range(gpu_count)))


@cache
def _acquire_slot(directory: Path, slot_count: int) -> tuple[int, BaseFileLock]:
    """Lock a free slot for the worker's lifetime. The job number cannot select it, as any worker may get any job."""
    for slot in cycle(range(slot_count)):
        lock = FileLock(directory / f"{slot}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            time.sleep(POLL_SECONDS)
        else:
            break
    return slot, lock
