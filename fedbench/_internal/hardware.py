"""The `hardware` group."""

import os
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveInt

from fedbench.errors import UserError
from fedbench.settings import Settings

if TYPE_CHECKING:
    from lightning import Fabric

NO_GPU = "This hardware option needs a CUDA device and torch finds none. Use hardware=cpu or hardware=multi_cpu."


def is_under_torchrun() -> bool:
    """Return whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


class Hardware(Settings):
    """Where a job runs.

    Attributes:
        device: The accelerator. `auto` uses a GPU if there is one.
        threads: The number of torch threads per process.
        precision: The precision of the clients' loss.
        compile: Whether the clients' loss runs under `torch.compile`.
        processes: The number of processes per node that share one federation.
        nodes: The number of nodes that share one federation.
        workers: The number of a sweep's jobs that run at once.
        jobs_per_gpu: The number of a sweep's jobs that share a GPU.
        checkpoint_seconds: The interval between checkpoints.
    """

    device: Literal["auto", "cpu", "gpu"] = "auto"
    threads: PositiveInt | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False
    processes: PositiveInt = 1
    nodes: PositiveInt = 1
    workers: PositiveInt | None = None
    jobs_per_gpu: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 30.0

    @property
    def world_size(self) -> int:
        """The number of processes on all nodes."""
        return self.nodes * self.processes

    @property
    def external_rank(self) -> int | None:
        """This process's rank, if torchrun or Slurm started the job's processes."""
        rank_name, size_name = (
            ("RANK", "WORLD_SIZE") if is_under_torchrun() else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        )
        process_count = int(os.environ.get(size_name, 1))
        if self.world_size == 1 or process_count == self.nodes == 1:
            return None
        if process_count != self.world_size:
            raise UserError(
                f"hardware.nodes and hardware.processes ask for {self.world_size} processes, but {process_count} "
                "started. Start that many with hardware=slurm, srun or torchrun."
            )
        return int(os.environ[rank_name])

    def __call__(self, process: int = 0) -> Fabric:
        """Configure torch, and return the Fabric of the job's process with the local rank `process`."""
        import torch
        from lightning import Fabric
        from lightning.fabric.plugins.environments import LightningEnvironment

        if self.device == "gpu" and not torch.cuda.is_available():
            raise UserError(NO_GPU)
        if self.threads:
            torch.set_num_threads(self.threads)
        # Sigmoid tails underflow into denormal numbers, which are many times slower on a CPU.
        torch.set_flush_denormal(True)
        # Once it has freed a block this large, glibc keeps smaller ones for reuse instead of unmapping them.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        environment = LightningEnvironment()  # or Fabric would look for a cluster to join
        if self.device == "cpu" or not torch.cuda.is_available():
            return Fabric(accelerator="cpu", devices=1, plugins=environment)
        torch.cuda.set_device(gpu := process % torch.cuda.device_count())
        return Fabric(accelerator="cuda", devices=[gpu], plugins=environment)
