"""Starting or joining the processes that share one federation."""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from joblib.externals.loky.backend import get_context
from lightning.fabric.plugins.environments import SLURMEnvironment
from torch import distributed

from fedbench._internal.hardware import Hardware, is_under_torchrun
from fedbench._internal.processes import run_in_child
from fedbench.federation.executors.distributed import WorkerPool, current_worker_pool

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
MESSAGE_TIMEOUT = timedelta(days=30)  # workers idle while rank 0 attacks; a dead peer is detected at once
PORTS = range(15_000, 25_000)
STEP_PORT_STRIDE = 997  # concurrent steps of one Slurm job get different ports, far from those of the next jobs


@contextmanager
def start_worker_pool(hardware: Hardware) -> Iterator[None]:
    """In this context, federations shard their clients over the processes that `hardware` requests."""
    if hardware.world_size == 1 or current_worker_pool.get():
        yield
        return
    rank = hardware.external_rank
    context = _spawn_workers(hardware) if rank is None else _join_group(_get_address(), rank, hardware.world_size)
    with context as pool:
        token = current_worker_pool.set(pool)
        try:
            yield
        finally:
            current_worker_pool.reset(token)


def serve_as_worker(hardware: Hardware) -> None:
    """Serve rank 0 from a process that torchrun or Slurm started, on the device that `hardware` selects."""
    rank = hardware.external_rank
    assert rank is not None
    local_rank = int(os.environ["LOCAL_RANK" if is_under_torchrun() else "SLURM_LOCALID"])
    with _join_group(_get_address(), rank, hardware.world_size) as pool:
        pool.serve_requests(hardware(local_rank))


def _get_address() -> str:
    """Return the address of rank 0: from MASTER_ADDR and MASTER_PORT, which torchrun sets, or from the Slurm step.

    Lightning's `SLURMEnvironment` cannot be instantiated unless srun was given `--ntasks-per-node`.
    """
    nodes = os.environ.get("SLURM_STEP_NODELIST", "127.0.0.1")
    job_id, step_id = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    host = os.environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)
    port = os.environ.get("MASTER_PORT") or PORTS[(job_id + STEP_PORT_STRIDE * step_id) % len(PORTS)]
    return f"tcp://{host}:{port}"


@contextmanager
def _spawn_workers(hardware: Hardware) -> Iterator[WorkerPool]:
    threads = torch.get_num_threads()
    worker_hardware = hardware.model_copy(update={"threads": hardware.threads or max(threads // hardware.processes, 1)})
    with ExitStack() as stack:
        # The rendezvous is a file and the traffic uses loopback, so nothing listens on the network.
        address = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous").as_uri()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        for rank in range(1, hardware.processes):
            pickled_function = pickle.dumps(partial(_run_worker, worker_hardware, address, rank))
            worker = get_context("loky").Process(target=run_in_child, args=(pickled_function,))
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.terminate)
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(worker_hardware.threads or 1)
        yield stack.enter_context(_join_group(address, 0, hardware.processes))


def _run_worker(hardware: Hardware, address: str, rank: int) -> None:
    with _join_group(address, rank, hardware.processes) as pool:
        pool.serve_requests(hardware(rank))


@contextmanager
def _join_group(address: str, rank: int, size: int) -> Iterator[WorkerPool]:
    distributed.init_process_group("gloo", address, RENDEZVOUS_TIMEOUT, size, rank)
    try:
        group = distributed.new_group(timeout=MESSAGE_TIMEOUT)
        assert isinstance(group, distributed.ProcessGroup)
        yield WorkerPool(group)
    finally:
        distributed.destroy_process_group()
