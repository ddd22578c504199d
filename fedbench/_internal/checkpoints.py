"""Saved progress of long computations."""

import io
import logging
import time
import zipfile
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fedbench._internal.files import replace_atomically
from fedbench.errors import UserError

FORMAT = 1

# Set by the job. It is not a field of a checkpoint, which attacks get, because it refers to the job's config.
before_save_hook: ContextVar[Callable[[], None] | None] = ContextVar("before_save_hook", default=None)

log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    """One file of saved state.

    Attributes:
        path: The file.
        seconds: The time since the last save after which `due` is true.
        is_read_only: Whether `save` does nothing.
    """

    path: Path
    seconds: float = 0
    is_read_only: bool = False
    _last_save_time: float = field(default_factory=time.monotonic)

    @property
    def due(self) -> bool:
        """Whether `seconds` have passed since the last save."""
        return time.monotonic() - self._last_save_time >= self.seconds

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None if the file is missing or damaged."""
        if not self.path.exists():
            return None
        if not _has_valid_checksums(self.path):
            log.warning("The checkpoint %s is damaged, so the computation restarts.", self.path)
            return None
        stored = torch.load(self.path, None if torch.cuda.is_available() else "cpu", weights_only=True)
        if stored.get("format") != FORMAT:
            raise UserError(f"{self.path} was written by another version of fedbench. Delete it to restart.")
        return stored["state"]

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file atomically. `state` must be loadable with `weights_only=True`."""
        if self.is_read_only:
            return
        if hook := before_save_hook.get():
            hook()
        content = io.BytesIO()  # torch's file writer hides ENOSPC
        torch.save({"format": FORMAT, "state": state}, content)
        with replace_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(content.getbuffer())
        self._last_save_time = time.monotonic()


def _has_valid_checksums(path: Path) -> bool:
    """`torch.save` writes a zip archive with a CRC for each member, which `torch.load` does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(archive.namelist()) and archive.testzip() is None
    except zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, RuntimeError, ValueError:
        return False


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one job.

    Attributes:
        directory: The directory of the files. None disables checkpointing.
        seconds: The minimum interval between saves.
    """

    directory: Path | None = None
    seconds: float = 0

    def open_subdirectory(self, name: str) -> Checkpoints:
        """Return the checkpoints in the subdirectory `name`."""
        return replace(self, directory=self.directory and self.directory / name)

    def of(self, stage: str, device: torch.device) -> Checkpoint | None:
        """Return the checkpoint of `stage` on the type of `device`, or None if checkpointing is disabled."""
        if not self.directory:
            return None
        return Checkpoint(self.directory / f"{stage}.{device.type}.pt", self.seconds)


NO_CHECKPOINTS = Checkpoints()
