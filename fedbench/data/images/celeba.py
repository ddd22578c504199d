"""Reader for CelebA's aligned faces, or a subset of them."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from fedbench._internal.files import Folders, check_size
from fedbench._internal.provenance import record_skipped_file
from fedbench.data.album import PRIVATE, PUBLIC, TEST, Album
from fedbench.data.file_cache import get_file_key
from fedbench.data.inputs import find_input
from fedbench.data.pictures import Shape, cache_images, list_image_names, load_image_files, read_image
from fedbench.data.tables.reader import iter_numbered_lines
from fedbench.errors import UserError

IMAGES = "img_align_celeba"
ATTRIBUTES, PARTITION, IDENTITIES = "list_attr_celeba.txt", "list_eval_partition.txt", "identity_CelebA.txt"
PARTS = {"0": PUBLIC, "1": TEST, "2": PRIVATE}  # the publisher's training, validation and test sets
MAX_MEMBER_BYTES = 2**26  # an image has 7 KB
CREDIT = "CelebA: Z. Liu, P. Luo, X. Wang and X. Tang. For non-commercial research only; do not redistribute."


def read_celeba(folders: Folders, attribute: str, shape: Shape) -> Album:
    """Return CelebA from the data directory of `folders`, labeled by `attribute` and fitted to `shape`."""
    source = find_input(folders, f"celeba/{IMAGES}.zip") or _require_input(folders, IMAGES)
    if (source / IMAGES).is_dir():  # Windows unpacks an archive into a directory of the same name
        source /= IMAGES
    split = _read_column(_require_input(folders, PARTITION), allowed=tuple(PARTS))
    names, parts = list(split), np.array([PARTS[part] for part in split.values()])
    for name in list_image_names(source) if source.is_dir() else ():
        if name not in split:
            record_skipped_file(source / name, f"{PARTITION} does not list it")

    def read_values(path: Path, heading: str | None = None, allowed: tuple[str, ...] = ()) -> np.ndarray:
        values = _read_column(path, heading, allowed)
        if missing := next((name for name in names if name not in values), None):
            raise UserError(f"{path} has no line for {missing!r}, which {PARTITION} lists.")
        return np.array([values[name] for name in names])

    def read_rows(indices: np.ndarray) -> Tensor:
        selected = [names[index] for index in indices]
        if source.is_dir():
            return load_image_files([source / name for name in selected], shape, folders.cache)
        key = [shape, get_file_key(source), selected]
        return cache_images(key, _iter_archive_images(source, selected, shape), folders.cache)

    labels = read_values(_require_input(folders, ATTRIBUTES), attribute, ("1", "-1")) == "1"
    if identity_path := find_input(folders, f"celeba/{IDENTITIES}"):
        identities = read_values(identity_path)
        parts[(parts == PUBLIC) & np.isin(identities, identities[parts == PRIVATE])] = -1
    return Album(labels, parts, read_rows, 2, CREDIT)


def _require_input(folders: Folders, name: str) -> Path:
    if path := find_input(folders, f"celeba/{name}"):
        return path
    raise UserError(
        f"celeba/{name} is not in the data directory, and CelebA's terms do not let fedbench download it. Get "
        f"{IMAGES}.zip, {ATTRIBUTES}, {PARTITION} and {IDENTITIES} from "
        "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html and put them in celeba/ under FEDBENCH_DATA or data_dir=."
    )


def _read_column(path: Path, heading: str | None = None, allowed: tuple[str, ...] = ()) -> dict[str, str]:
    """Map each file name to its value under `heading`. Without one, the table has two columns and no header."""
    rows = ((number, line.split()) for number, line in iter_numbered_lines(path))
    column, field_count, values = 1, 2, {}
    if heading is not None:
        next(rows, None)  # the row count
        _, header = next(rows, (0, []))
        if heading not in header:
            raise UserError(f"dataset.attribute={heading} is not on the second line of {path}: {' '.join(header)}")
        column, field_count = header.index(heading) + 1, len(header) + 1
    for number, fields in rows:
        if len(fields) != field_count:
            raise UserError(f"Line {number} of {path} has {len(fields)} space-separated fields, not {field_count}.")
        if allowed and fields[column] not in allowed:
            raise UserError(f"Line {number} of {path} has {fields[column]!r}, not one of {', '.join(allowed)}.")
        values[fields[0]] = fields[column]
    if not values:
        raise UserError(f"{path} lists no images.")
    return values


def _iter_archive_images(source: Path, names: list[str], shape: Shape) -> Iterator[Tensor]:
    try:
        with zipfile.ZipFile(source) as archive:
            for name in names:
                member, location = archive.getinfo(f"{IMAGES}/{name}"), f"{name} in {source}"
                check_size(location, member.file_size, MAX_MEMBER_BYTES, "Get the archive again.")
                yield read_image(io.BytesIO(archive.read(member)), shape, location)
    except KeyError as error:
        raise UserError(f"{source} has no {IMAGES}/{name}, which {PARTITION} lists.") from error
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{source} is not a readable zip archive: {error}") from error
