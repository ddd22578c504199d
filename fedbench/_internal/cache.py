"""Checksummed cache entries of tensors or text, each stored under a hash of everything that determines it."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedbench._internal.checkpoints import Checkpoint
from fedbench._internal.files import replace_atomically

# The libraries whose code takes part in computing an entry.
LIBRARIES = (
    *("diffusers", "lightning", "numpy", "peft", "pillow", "scikit-learn", "scipy", "soundfile", "timm"),
    *("tokenizers", "torch", "torchaudio", "torchvision", "transformers", "umap-learn", "hdbscan"),
)
ALL_SOURCES = ("**/*.py",)

log = logging.getLogger(__name__)


def compute_fingerprint(parts: Iterable[object]) -> str:
    """Return a SHA-256 digest of the values in `parts`, recursing into containers, dataclasses and plain objects."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(repr(part.shape).encode())
            values = part.detach().cpu().contiguous().as_strided([part.numel()], [1])  # an empty one may have stride 0
            digest.update(values.view(torch.uint8).numpy().data)
        elif isinstance(part, np.ndarray):  # the repr of a large array omits most values
            digest.update(repr((part.shape, part.tolist())).encode())
        elif isinstance(part, dict):
            digest.update(compute_fingerprint(part.items()).encode())
        elif isinstance(part, list | tuple):
            digest.update(compute_fingerprint(part).encode())
        elif is_dataclass(part):
            field_values = (getattr(part, field.name) for field in fields(part))
            digest.update(compute_fingerprint([repr(type(part)), *field_values]).encode())
        elif type(part).__repr__ is object.__repr__:  # the default repr contains a memory address
            digest.update(compute_fingerprint([repr(type(part)), *vars(part).items()]).encode())
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()


@cache
def compute_code_digest(patterns: tuple[str, ...] = ALL_SOURCES) -> str:
    """Hash fedbench's files that match `patterns`, and the versions of `LIBRARIES`. It is part of every cache key."""
    versions = []
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append((name, version(name)))
    package = Path(__file__).parents[1]
    sources = [file.read_bytes() for pattern in patterns for file in sorted(package.glob(pattern))]
    return compute_fingerprint([versions, *sources])


@contextmanager
def lock_entry(path: Path) -> Iterator[bool]:
    """Hold the lock of the cache entry at `path`. Yield False, without a lock, if the cache is not writable."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            log.info("The cache directory %s is not writable (%s), so nothing is stored.", path.parent, error.strerror)
            is_writable = False
        else:
            is_writable = True
        yield is_writable


def load_or_compute(
    directory: Path, key: Iterable[object], compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Return the entry for `key`, or compute and store it once, even when several processes request it concurrently.

    A damaged entry is recomputed. Reading an intact entry writes nothing, so the cache may be read-only.

    Args:
        directory: The directory of the entry.
        key: Every value that determines the entry. The code digest is added to it.
        compute: Returns the tensors by name.
    """
    return load_or_resume(directory, key, lambda _: compute())


def load_or_resume(
    directory: Path,
    key: Iterable[object],
    compute: Callable[[Checkpoint], dict[str, Tensor]],
    sources: tuple[str, ...] = ALL_SOURCES,
) -> dict[str, Tensor]:
    """Like `load_or_compute`, but `compute` receives a checkpoint that is kept until the result is stored.

    `sources` are the patterns, relative to the package, of all files whose code determines the entry.
    """
    path = directory / f"{compute_fingerprint([compute_code_digest(sources), *key])}.safetensors"
    if (tensors := _read_entry(path)) is not None:
        return tensors
    with lock_entry(path) as is_writable:
        if (tensors := _read_entry(path)) is not None:  # stored by the process that held the lock
            return tensors
        if path.exists():
            log.warning("The cache entry %s is damaged and will be recomputed.", path)
        checkpoint = Checkpoint(path.with_suffix(".checkpoint"), is_read_only=not is_writable)
        tensors = {name: value.detach().cpu().contiguous() for name, value in compute(checkpoint).items()}
        if is_writable:
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(save(tensors, {"checksum": _compute_tensor_checksum(tensors)}))
            checkpoint.path.unlink(missing_ok=True)
    return tensors


def _read_entry(path: Path) -> dict[str, Tensor] | None:
    """Return None if the entry is missing or fails its checksum."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
            checksum = (file.metadata() or {}).get("checksum")
    except OSError, SafetensorError:
        return None
    return tensors if checksum == _compute_tensor_checksum(tensors) else None


def _compute_tensor_checksum(tensors: dict[str, Tensor]) -> str:
    return compute_fingerprint((name, tensors[name].dtype, tensors[name]) for name in sorted(tensors))


def read_text_entry(path: Path) -> str | None:
    """Return the text stored at `path`, or None if the entry is missing or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content.decode() if checksum == _compute_text_checksum(path, content) else None


def write_text_entry(path: Path, text: str) -> None:
    """Store `text` at `path` after a line with its checksum, unless the cache is read-only."""
    content = text.encode()
    try:
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(_compute_text_checksum(path, content) + b"\n" + content)
    except OSError as error:
        log.debug("The cache entry %s was not stored: %s", path, error)


def _compute_text_checksum(path: Path, content: bytes) -> bytes:
    """Include the file name, which is the key, so that another key's entry is rejected too."""
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()
