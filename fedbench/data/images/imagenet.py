"""Reader for ILSVRC-2012 in class directories: the publisher's train/ and val/, or a sample in images/."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fedbench._internal.files import Folders
from fedbench._internal.provenance import record_skipped_file
from fedbench.data.album import PRIVATE, PUBLIC, TEST, Album, split_three_ways
from fedbench.data.images.image_directory import list_class_images
from fedbench.data.inputs import find_input
from fedbench.data.pictures import Shape, list_image_names, load_image_files
from fedbench.data.tables.reader import iter_table
from fedbench.errors import UserError

CLASS_COUNT = 1000
CREDIT = "ImageNet: J. Deng et al.; O. Russakovsky et al. For non-commercial research only; do not redistribute."


def read_imagenet(folders: Folders, shape: Shape) -> Album:
    """Return ImageNet from the data directory of `folders`, fitted to `shape`."""
    files: list[tuple[Path, str, str]] = []
    for root in _find_roots(folders):
        if not (classes := list_class_images(root)):
            raise UserError(f"{root} has no class directories. Sort its images into directories such as n01440764/.")
        for name in list_image_names(root):
            record_skipped_file(root / name, "it is in no class directory")
        train_count = len(files)  # the images before the last root
        files += [(root, wnid, name) for wnid, names in classes.items() for name in names]
    class_indices = _read_class_indices(folders, {wnid for _, wnid, _ in files})
    labels = np.array([class_indices[wnid] for _, wnid, _ in files])
    parts = split_three_ways(labels[train_count:])
    if train_count:
        parts = np.concatenate([np.full(train_count, PUBLIC), np.where(parts == TEST, TEST, PRIVATE)])

    def read_rows(indices: np.ndarray) -> Tensor:
        return load_image_files([Path(*files[index]) for index in indices], shape, folders.cache)

    return Album(labels, parts, read_rows, CLASS_COUNT, CREDIT)


def _find_roots(folders: Folders) -> list[Path]:
    for names in (("train", "val"), ("images",)):
        if roots := [root for name in names if (root := find_input(folders, f"imagenet/{name}"))]:
            return roots
    raise UserError(
        "imagenet/ in the data directory has no train/, val/ or images/, and ImageNet's terms do not let fedbench "
        "download it. Get ILSVRC-2012 from https://image-net.org and put its class directories in imagenet/train/, "
        "imagenet/val/ or both, under FEDBENCH_DATA or data_dir=."
    )


def _read_class_indices(folders: Folders, wnids: set[str]) -> dict[str, int]:
    """Map each WordNet ID to the class index that pretrained models use."""
    if not (path := find_input(folders, "imagenet/classes.csv")):
        if len(wnids) != CLASS_COUNT:
            raise UserError(
                f"imagenet/ has {len(wnids)} class directories, not {CLASS_COUNT}, so their order does not give their "
                "labels. Add imagenet/classes.csv with the columns index and wnid."
            )
        return {wnid: index for index, wnid in enumerate(sorted(wnids))}
    rows = (row.cells for row in iter_table(path, {"index": ["index"], "wnid": ["wnid"]}))
    indices = {row["wnid"]: int(row["index"]) for row in rows if row["index"].isdecimal()}
    if unknown := sorted(wnid for wnid in wnids if indices.get(wnid) not in range(CLASS_COUNT)):
        raise UserError(f"{path} gives the class directory {unknown[0]} no index from 0 to {CLASS_COUNT - 1}.")
    return indices
