"""Whether a job runs the user's code, and which files and environment variables that code depends on."""

import ast
import os
import re
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
SYSTEM_DIRECTORIES = (
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "scripts")),
    "/dev/",
    "/proc/",
    "/sys/",
)
FUNCTION_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
FILE_NAME = re.compile(r"(~/)?[\w ./-]{1,200}\.\w+")
NATIVE_READERS = rb"(import|from) +(cv2|h5py|lmdb|onnxruntime|pyarrow|safetensors|soundfile)\b|from_file|read_parquet"
# Audit events through which code can get data that no file stamp covers.
UNTRACEABLE_EVENTS = frozenset({"os.system", "socket.connect", "sqlite3.connect", "subprocess.Popen"})
AUDIT_EVENTS = UNTRACEABLE_EVENTS | {"exec", "open", "os.listdir", "os.scandir"}

# When the user's code last read each path. Modules outlive a job, so this record lasts as long as the process.
_read_times: dict[str, int] = {}
_written_paths: set[Path] = set()
_active_trackers: list[UserCodeTracker] = []


def is_built_in(instance: object) -> bool:
    """Return whether fedbench defines the class of `instance`."""
    return type(instance).__module__.startswith("fedbench.")


def names_user_code(config: object) -> bool:
    """Return whether `config` has a `_target_` outside fedbench, or names a function as `SOURCE:function`."""
    return any(_iter_code_references(config))


class UserCodeTracker:
    """Observes, through Python's audit events, the modules that the user's code imports and the files that it opens.

    Attributes:
        is_complete: False if the code has no source file, or used a process, a socket or a database.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        references = set(_iter_code_references(config))
        self._is_enabled = bool(references)
        self._package_names = {re.split(r"[.:]", reference)[0] for reference in references}
        self.is_complete = "__main__" not in self._package_names or hasattr(sys.modules["__main__"], "__file__")

    @contextmanager
    def observe(self) -> Iterator[None]:
        """Track the code that runs in this context. A config without the user's code pays nothing for it."""
        if self._is_enabled:
            _install_audit_hook()
        _active_trackers.append(self)
        try:
            yield
        finally:
            _active_trackers.remove(self)

    def find_read_times(self) -> dict[Path, int]:
        """Return the time in nanoseconds at which the code read each path. It is 0 for a missing one."""
        if not self._is_enabled:
            return {}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and (_is_user_path(file) or name.partition(".")[0] in self._package_names):
                _read_times.setdefault(file, _install_audit_hook())  # imported before the hook was installed
        times = {Path(name): time_ns for name, time_ns in _read_times.items()}
        # A test for a file's existence raises no audit event, but a string literal usually names the file.
        for source, time_ns in list(times.items()):
            for literal in filter(FILE_NAME.fullmatch, _find_literals(source, time_ns)):
                for path in (Path(literal).expanduser().absolute(), source.parent / literal):
                    if not path.is_dir() and path not in _written_paths:
                        times.setdefault(path, time_ns)
        return {path: time_ns if path.exists() else 0 for path, time_ns in times.items()}

    def find_variable_names(self) -> set[str]:
        """Return the names of the environment variables that the code may read."""
        sources = self._find_sources(rb"environ|getenv").items()
        return {name for source in sources for name in _find_literals(*source) if name.isidentifier()}

    def imports_native_reader(self) -> bool:
        """Return whether the code uses a library that opens files without raising an audit event."""
        return bool(self._find_sources(NATIVE_READERS))

    def _find_sources(self, pattern: bytes) -> dict[Path, int]:
        return {
            path: time_ns
            for path, time_ns in self.find_read_times().items()
            if path.suffix == ".py" and path.is_file() and re.search(pattern, path.read_bytes())
        }


def _iter_code_references(node: object, key: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _iter_code_references(child, name)
    elif isinstance(node, list):
        for child in node:
            yield from _iter_code_references(child, key)
    elif isinstance(node, str):
        is_function = key in ("factory", "recogniser", "references") and FUNCTION_REFERENCE.fullmatch(node)
        if is_function or (key == "_target_" and not node.startswith("fedbench.")):
            yield node


@cache
def _find_literals(source: Path, read_time_ns: int) -> set[str]:
    """Return the string constants of a Python source file. `read_time_ns` is only part of the cache key."""
    with suppress(OSError, SyntaxError, ValueError):
        if source.suffix == ".py":
            constants = (
                node.value for node in ast.walk(ast.parse(source.read_bytes())) if isinstance(node, ast.Constant)
            )
            return {value for value in constants if isinstance(value, str)}
    return set()


def _is_user_path(path: str) -> bool:
    is_library = path.startswith(("<", PACKAGE_DIRECTORY, *SYSTEM_DIRECTORIES))
    return not (is_library or "site-packages" in path or "dist-packages" in path)


@cache
def _install_audit_hook() -> int:
    """Return the time of installation. An audit hook cannot be removed, so it is installed once."""
    sys.addaudithook(_handle_audit_event)
    return time.time_ns()


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in AUDIT_EVENTS or not _active_trackers:
        return
    if event == "exec":
        _record_access(getattr(arguments[0], "co_filename", None))
    elif not _is_called_by_user_code():
        return
    elif event in UNTRACEABLE_EVENTS:
        _active_trackers[-1].is_complete = False
    else:
        _record_access(arguments[0] or ".", is_write=event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))


def _record_access(target: object, *, is_write: bool = False) -> None:
    if not isinstance(target, str | bytes | os.PathLike) or (name := os.fsdecode(target)).startswith("<"):
        return
    path = Path(name).absolute()
    if is_write:
        _written_paths.add(path)
    elif _is_user_path(str(path)):
        _read_times[str(path)] = time.time_ns()


def _is_called_by_user_code() -> bool:
    """Return whether the user's code is on the call stack above the nearest fedbench or import frame."""
    frame: FrameType | None = sys._getframe(2)
    while frame and not (name := frame.f_code.co_filename).startswith((PACKAGE_DIRECTORY, "<frozen importlib")):
        if _is_user_path(name):
            return True
        frame = frame.f_back
    return False
