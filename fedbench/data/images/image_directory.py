"""Reader for the user's images: one subdirectory per class, or a single flat directory."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fedbench._internal.provenance import record_skipped_file
from fedbench.data.album import Album, split_three_ways
from fedbench.data.inputs import list_entries, record_input
from fedbench.data.pictures import Shape, list_image_names, load_image_files, record_skipped_subdirectories
from fedbench.errors import UserError


def read_image_directory(root: Path, shape: Shape, cache: Path) -> Album:
    """Return the images under `root`, fitted to `shape`. Decoded images are stored in `cache`."""
    record_input(root)
    classes, unlabeled = list_class_images(root), list_image_names(root)
    if classes and unlabeled:
        raise UserError(
            f"{root} has both class directories, such as {next(iter(classes))}, and images outside them, such as "
            f"{unlabeled[0]}. Move one or the other."
        )
    if not classes and not unlabeled:
        raise UserError(f"There are no images in {root} or in its subdirectories.")
    classes = classes or {"": unlabeled}
    files = [(class_name, name) for class_name, names in classes.items() for name in names]
    labels = np.repeat(np.arange(len(classes)), [len(names) for names in classes.values()])

    def read_rows(indices: np.ndarray) -> Tensor:
        return load_image_files([root.joinpath(*files[index]) for index in indices], shape, cache)

    # A classifier with one output has zero loss, and so no gradient.
    return Album(labels, split_three_ways(labels), read_rows, max(len(classes), 2))


def list_class_images(root: Path) -> dict[str, list[str]]:
    """Map each subdirectory of `root` that holds images to their names."""
    classes = {}
    for directory in (root / entry.name for entry in list_entries(root) if entry.is_dir()):
        if names := list_image_names(directory):
            classes[directory.name] = names
            record_skipped_subdirectories(directory)
        elif nested := list_class_images(directory):
            raise UserError(
                f"The images in {directory / next(iter(nested))} are nested too deeply. {root} should hold one "
                "directory per class, with the images directly in it."
            )
        else:
            record_skipped_file(directory, "it holds no images, so it is not a class")
    return classes
