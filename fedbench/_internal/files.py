"""The data and cache directories, atomic writes and locks."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedbench.errors import UserError

TEMPORARY_PREFIX = ".unfinished-"
LOCK_NAME = ".fedbench.lock"


@dataclass(frozen=True)
class Folders:
    """The directories from which datasets are read.

    Attributes:
        data: The user's data directory, if any. It may be read-only.
        cache: The directory for downloads and computed entries.
    """

    data: Path | None
    cache: Path

    def find(self, name: str) -> Path | None:
        """Return the path of `name` in the data directory, or None if it does not exist."""
        return self.data / name if self.data and (self.data / name).exists() else None


def is_hidden(name: str) -> bool:
    """Return whether `name` is that of a dotfile or of macOS archive metadata."""
    return name.startswith((".", "__MACOSX"))


def check_size(name: Path | str, size: int, limit: int, advice: str) -> None:
    """Raise a `UserError` that ends with `advice` if the `size` of `name` exceeds `limit`, both in bytes."""
    if size > limit:
        raise UserError(f"{name} takes {size:,} bytes, and the limit is {limit:,}. {advice}")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block completes."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}.{path.name}")
    with report_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file)  # a network file system may report ENOSPC only here
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, escaping the surrogates that an undecodable file name contains."""
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_text(text))


@contextmanager
def report_full_disk(path: Path) -> Iterator[None]:
    """Convert a full disk or an exceeded quota into a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk is full, so {path} could not be written. Earlier results are intact: free some space and "
            "run the same command again."
        ) from error


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left under `directory`. The caller must hold its lock."""
    for file in directory.rglob(f"{TEMPORARY_PREFIX}*"):
        file.unlink()


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, or raise `UserError` if another run has. The lock is released if the process dies."""
    path = directory / LOCK_NAME
    lock = FileLock(path, blocking=False)
    try:
        with report_full_disk(directory):
            lock.acquire()
    except Timeout:
        raise UserError(
            f"Another run is writing to {directory}. Give each run its own hydra.run.dir. For the tasks of srun or "
            "torchrun to share one run, set hardware.processes to the number of tasks on each node."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
