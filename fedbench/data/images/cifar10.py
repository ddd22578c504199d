"""Reader for CIFAR-10 in the publisher's Python format."""

import io
import pickle
import tarfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbench._internal.cache import load_or_compute
from fedbench._internal.files import Folders, check_size
from fedbench.data.album import PRIVATE, PUBLIC, TEST, Album
from fedbench.data.file_cache import check_digest, download_file, get_file_key
from fedbench.data.inputs import find_input, record_input
from fedbench.data.pictures import Shape, fit_images
from fedbench.errors import UserError

ARCHIVE, DIRECTORY, SUBSET = "cifar-10-python.tar.gz", "cifar-10-batches-py", "cifar-10-python-subset.tar.gz"
BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
CLASS_COUNT = 10
MAX_MEMBER_BYTES = 2**28  # a batch has 31 MB
CREDIT = "CIFAR-10: A. Krizhevsky, V. Nair and G. Hinton."
HINT = f"Put {ARCHIVE}, or its directory {DIRECTORY}, in cifar10/ under FEDBENCH_DATA or data_dir=."
ALLOWED_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),  # Python 3 writes bytes with it in protocol 2
}


class ArrayUnpickler(pickle.Unpickler):
    """An unpickler that builds only NumPy arrays and built-in values."""

    def find_class(self, module: str, name: str) -> Any:
        current_module = module.replace("numpy.core.", "numpy._core.")
        if (current_module, name) not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(current_module, name)


def read_cifar10(folders: Folders, url: str, md5: str, shape: Shape) -> Album:
    """Return CIFAR-10 fitted to `shape`, from the data directory of `folders` or else from `url` with the sum `md5`."""
    cache = folders.cache / "cifar10"
    if source := find_input(folders, *(f"cifar10/{name}" for name in (ARCHIVE, DIRECTORY, SUBSET))):
        paths = _list_batch_files(source) if source.is_dir() else [source]
        record_input(*paths)
        table = load_or_compute(cache, map(get_file_key, paths), lambda: _decode_batches(source))
    else:
        verify = partial(check_digest, expected=md5, algorithm="md5")
        download_archive = partial(download_file, url, cache / ARCHIVE, verify, HINT)
        table = load_or_compute(cache, [md5], lambda: _decode_batches(download_archive()))

    def read_rows(indices: np.ndarray) -> Tensor:
        return fit_images(table["pixels"][indices].float().div_(255), shape)

    return Album(table["labels"].numpy(), table["parts"].numpy(), read_rows, CLASS_COUNT, CREDIT)


def _list_batch_files(directory: Path) -> list[Path]:
    return [directory / name for name in BATCH_NAMES if (directory / name).exists()]


def _decode_batches(source: Path) -> dict[str, Tensor]:
    """The training batches are public. The test batch is private, except for its last quarter, the test set."""
    contents = _read_batches(source)
    if "test_batch" not in contents or len(contents) < 2:
        raise UserError(f"{source} should hold test_batch and at least one of data_batch_1 to data_batch_5.")
    batches = [_decode_batch(contents[name], f"{name} in {source}") for name in BATCH_NAMES if name in contents]
    pixels, labels = map(torch.cat, zip(*batches, strict=True))
    held_out_count = len(batches[-1][1])
    parts = torch.full([len(labels)], PUBLIC)
    parts[len(labels) - held_out_count :] = PRIVATE
    parts[len(labels) - held_out_count // 4 :] = TEST
    return {"pixels": pixels, "labels": labels, "parts": parts}


def _read_batches(source: Path) -> dict[str, bytes]:
    if source.is_dir():
        return {path.name: path.read_bytes() for path in _list_batch_files(source)}
    contents = {}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                check_size(f"{member.name} in {source}", member.size, MAX_MEMBER_BYTES, "Get the archive again.")
                if (name := PurePosixPath(member.name).name) in BATCH_NAMES and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"{source} is not a complete tar archive. Get it again.") from error
    return contents


def _decode_batch(content: bytes, location: str) -> tuple[Tensor, Tensor]:
    try:
        batch = ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        labels = torch.tensor(batch["labels"]).long()
        pixels = torch.tensor(batch["data"]).reshape(len(labels), 3, 32, 32)
        if pixels.dtype != torch.uint8 or not ((labels >= 0) & (labels < CLASS_COUNT)).all():
            raise ValueError("it should hold bytes, and labels from 0 to 9")
    except Exception as error:  # a corrupt pickle can raise any exception
        raise UserError(f"{location} is not a CIFAR-10 batch: {error!r}") from error
    return pixels, labels
