"""Downloads and unpacked directories in the cache. Each entry is verified on use and rebuilt if it is corrupt."""

import hashlib
import json
import logging
import shutil
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from fedbench._internal.files import replace_atomically, write_text
from fedbench.errors import UserError

TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def download_file(url: str, path: Path, verify: Callable[[Path], object], hint: str) -> Path:
    """Download `url` to `path` and return `path`. Nothing is written if `path` already holds a valid copy.

    Args:
        url: The file's address.
        path: The destination in the cache.
        verify: Raises `UserError` for an invalid file, which is then not kept.
        hint: Appended to the error message, to explain how to provide the file manually.
    """
    if path.exists():
        try:
            verify(path)
            return path
        except (OSError, UserError) as error:
            log.warning("The cached copy of %s is damaged: %s", url, error)
    log.info("Downloading %s", url)
    with replace_atomically(path) as temporary_path:
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, temporary_path.open("wb") as file:
                shutil.copyfileobj(response, file)
            verify(temporary_path)
        except (OSError, HTTPException, ValueError, UserError) as error:
            reason = str(error).replace(str(temporary_path), path.name).rstrip(".")
            raise UserError(f"Could not download {url}: {reason}. {hint}") from error
    return path


def compute_file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the file at `path` under the `hashlib` `algorithm`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def check_digest(path: Path, expected: str, algorithm: str = "sha256") -> None:
    """Raise `UserError` unless the digest of `path` under `algorithm` equals `expected`."""
    if compute_file_digest(path, algorithm) != expected:
        raise UserError(f"{path} is not the publisher's file: its checksum differs.")


def get_file_key(path: Path) -> tuple[str, list[int]]:
    """Return a cache key that changes with the file at `path`, even if its size and modification time do not."""
    try:
        return str(path.absolute()), _get_stamp(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def build_directory_once(directory: Path, fill_directory: Callable[[Path], None]) -> Path:
    """Return `directory`, calling `fill_directory` first if it is missing or corrupt.

    The directory is created atomically, even for concurrent processes. If it is intact, nothing is written.
    """
    checksum_path = Path(f"{directory}.checksums.json")
    if _is_intact(directory, checksum_path):
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if _is_intact(directory, checksum_path):
            return directory
        with TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
            contents = Path(temporary_directory, directory.name)
            contents.mkdir()
            fill_directory(contents)
            files = _list_files(contents)
            checksums = {name: [_get_stamp(path), compute_file_digest(path)] for name, path in files.items()}
            if directory.exists():
                log.warning("Replacing the damaged cache entry %s", directory)
                directory.rename(Path(temporary_directory, ".damaged"))
            write_text(checksum_path, json.dumps(checksums))
            contents.rename(directory)
    return directory


def _is_intact(directory: Path, checksum_path: Path) -> bool:
    """Hash only the files whose stamp has changed, because a corpus takes gigabytes."""
    try:
        checksums, files = dict(json.loads(checksum_path.read_bytes())), _list_files(directory)
        if not directory.is_dir() or files.keys() != checksums.keys():
            return False
        return all(
            _get_stamp(files[name]) == stamp or compute_file_digest(files[name]) == digest
            for name, (stamp, digest) in checksums.items()
        )
    except OSError, ValueError, TypeError:
        return False


def _list_files(directory: Path) -> dict[str, Path]:
    return {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}


def _get_stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
