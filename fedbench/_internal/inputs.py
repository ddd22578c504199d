"""A job's input files, and whether they have changed since it read them."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbench._internal.files import write_text
from fedbench._internal.identity import EXECUTION_KEYS, compute_digest
from fedbench._internal.provenance import Provenance
from fedbench._internal.user_code import UserCodeTracker, names_user_code

MANIFEST_NAME = ".fedbench-inputs.json"


def find_named_paths(config: dict[str, Any]) -> set[Path]:
    """Return the existing files and directories that a value in `config` may name."""
    essential = {key: value for key, value in config.items() if key not in EXECUTION_KEYS}
    return {path for text in _iter_strings(essential) for path in _iter_candidates(text) if os.path.exists(path)}  # noqa: PTH110


def stamp_named_files(config: dict[str, Any], output_directory: Path | None = None) -> str:
    """Hash the size and modification time of every file that `config` names, except those in `output_directory`."""
    files = sorted({file for path in find_named_paths(config) for file in iter_files(path, output_directory)})
    states = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    return compute_digest([config.get("data_dir"), states])


def iter_files(path: Path, output_directory: Path | None = None) -> Iterator[Path]:
    """Yield `path` if it is a file, or else its files that are neither hidden nor in a nested `output_directory`."""
    if path.is_file():
        yield path
    excluded = output_directory and output_directory.resolve()
    for directory, subdirectories, names in path.walk(follow_symlinks=True) if path.is_dir() else ():
        if directory != path and ("pyvenv.cfg" in names or directory.resolve() == excluded):
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "__pycache__"]
        yield from filter(Path.is_file, (directory / name for name in names if not name.startswith(".")))


@dataclass
class JobInputs:
    """Every input of a running job: what its config names, what readers record, and what the user's code reads.

    Attributes:
        config: The job's resolved config.
        output_directory: The directory of the job, or of its sweep. Its files are inputs only if named themselves.
        provenance: The record that the readers fill.
        user_code: The tracker of the user's code.
    """

    config: dict[str, Any]
    output_directory: Path
    provenance: Provenance
    user_code: UserCodeTracker
    _start_time_ns: int = field(default_factory=time.time_ns)
    _stamps: dict[str, str | None] = field(default_factory=dict)

    def resolve_files(self) -> set[Path]:
        """Return the real path of every input file."""
        # In the output directory itself, the ledger tells the user's files from an earlier run's.
        paths = (
            path
            for path in self._get_read_times()
            if not (path.is_dir() and path.resolve() == self.output_directory.resolve())
        )
        return {file.resolve() for path in paths for file in iter_files(path, self.output_directory)}

    def write_manifest(self, directory: Path) -> None:
        """Store the state of the inputs in `directory`, for `has_same_inputs`."""
        for path, read_time_ns in self._get_read_times().items():
            if str(path) not in self._stamps:
                self._stamps[str(path)] = _stamp_path(path, self.output_directory, read_time_ns)
        manifest = {
            "is_complete": self.user_code.is_complete and not self.user_code.imports_native_reader(),
            # In a copy of the project, relative paths name other files than those that are stamped here.
            "working_directory": str(Path.cwd()) if self._depends_on_working_directory() else None,
            "paths": self._stamps,
            "environment": {
                name: compute_digest(os.environ.get(name)) for name in self.user_code.find_variable_names()
            },
        }
        write_text(directory / MANIFEST_NAME, json.dumps(manifest))

    def _depends_on_working_directory(self) -> bool:
        return names_user_code(self.config) or not all(path.is_absolute() for path in find_named_paths(self.config))

    def _get_read_times(self) -> dict[Path, int]:
        paths = find_named_paths(self.config) | self.provenance.input_files
        return self.user_code.find_read_times() | {path.absolute(): self._start_time_ns for path in paths}


def has_same_inputs(directory: Path, output_directory: Path) -> bool:
    """Return whether every input in the manifest in `directory` is unchanged. False if there is no valid manifest."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        return (
            manifest["is_complete"]
            and manifest["working_directory"] in (None, str(Path.cwd()))
            and all(compute_digest(os.environ.get(name)) == value for name, value in manifest["environment"].items())
            and all(_stamp_path(Path(path), output_directory) == stamp for path, stamp in manifest["paths"].items())
        )
    except OSError, KeyError, TypeError, ValueError:
        return False


def _stamp_path(path: Path, output_directory: Path, read_time_ns: int | None = None) -> str | None:
    """Return None, which equals no later stamp, if a file has changed or gone since `read_time_ns`."""
    statuses = {str(file): file.stat() for file in sorted(iter_files(path, output_directory))}
    if read_time_ns and not (path.exists() and all(stat.st_ctime_ns <= read_time_ns for stat in statuses.values())):
        return None
    return compute_digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in statuses.items()])


def _iter_strings(node: object) -> Iterator[str]:
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iter_strings(child)
    elif isinstance(node, str) and node and not node.startswith("fedbench."):
        yield node


def _iter_candidates(text: str) -> Iterator[Path]:
    """Yield what `text` may name: a path, `file.py:function`, `package.module:function` or `package.module.Class`."""
    source = text.rpartition(":")[0]
    yield from (Path(os.path.expanduser(name)) for name in (text, source) if name)  # noqa: PTH111 - it never raises
    if module := source or text.rpartition(".")[0]:
        yield from (Path(root, f"{module.replace('.', '/')}.py").absolute() for root in sys.path)
