"""The set of jobs that one command launched. The sweep directory may also hold jobs of earlier commands."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from fedbench._internal.identity import compute_digest
from fedbench._internal.processes import catch_termination, tie_joblib_workers_to_parent


class JobRegistry(Callback):
    """A Hydra callback that keeps one entry per job, in a directory that all of the command's processes share.

    Args:
        sweep: The sweep directory.
        launch: A name that is unique to this invocation of the command.
    """

    current: ClassVar[JobRegistry | None] = None  # set in the main process only

    def __init__(self, sweep: str, launch: str) -> None:
        self.sweep_directory = Path(sweep).absolute()
        self.directory = self.sweep_directory / f".job-registry-{launch}"
        self.writes_report = True

    @classmethod
    def from_hydra_config(cls, hydra_config: Any) -> JobRegistry:
        """Open the registry that `hydra_config`, the `hydra` node of a config, describes."""
        callback = hydra_config.callbacks.job_registry
        return cls(callback.sweep, callback.launch)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        JobRegistry.current = JobRegistry.from_hydra_config(config.hydra)
        tie_joblib_workers_to_parent()
        catch_termination()

    def claim_job(self, job_directory: Path, job_number: int) -> bool:
        """Return False if another `job_number` has claimed `job_directory`. A requeued Slurm job keeps its claim."""
        entry = self._get_entry_path(job_directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            entry.symlink_to(str(job_number))  # created with its content atomically, even on a network file system
        return str(entry.readlink()) == str(job_number)

    def __contains__(self, job_directory: Path) -> bool:
        return self._get_entry_path(job_directory).is_symlink()

    def close(self) -> None:
        """Delete all entries."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def _get_entry_path(self, job_directory: Path) -> Path:
        return self.directory / compute_digest(str(job_directory.resolve()))
