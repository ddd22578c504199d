"""Locating the user's files, and recording in the job's provenance which are read and which are skipped."""

import os
from pathlib import Path

from fedbench._internal.files import Folders, is_hidden
from fedbench._internal.provenance import record_input_file, record_skipped_file
from fedbench.errors import UserError

METADATA_PREFIXES = (".DS_Store", "._", "__MACOSX", ".fedbench-")  # written by macOS or fedbench, and never data


def record_input(*paths: Path) -> None:
    """Record each of `paths` and, if it leads through a symbolic link, its target."""
    for path in paths:
        record_input_file(path)
        record_input_file(path.resolve())


def find_input(folders: Folders, *names: str) -> Path | None:
    """Return and record the first of `names` that exists in the data directory of `folders`."""
    if path := next(filter(None, map(folders.find, names)), None):
        record_input(path)
    return path


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the visible entries of `directory` by name. Record hidden ones as skipped, and link targets as inputs."""
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{directory} is not a readable directory: {error.strerror}.") from error
    for entry in entries:
        if is_hidden(entry.name):
            if not entry.name.startswith(METADATA_PREFIXES):
                record_skipped_file(entry.path, "its name begins with a dot")
        elif entry.is_symlink():
            record_input(Path(entry.path))
    return [entry for entry in entries if not is_hidden(entry.name)]
