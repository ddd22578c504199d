"""Listing, decoding, resizing and caching image files. `shape` is always (channels, height, width)."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from fedbench._internal.cache import load_or_compute
from fedbench._internal.provenance import record_skipped_file
from fedbench.data.file_cache import get_file_key
from fedbench.data.inputs import list_entries, record_input
from fedbench.errors import UserError

Shape = tuple[int, int, int]

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif")
UNSUPPORTED_SUFFIXES = (".heic",)  # listed as images, so that they raise an error and are not skipped
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def read_images(directory: Path, shape: Shape) -> Tensor:
    """Return the images directly in `directory`, sorted by name and fitted to `shape`, as N x C x H x W in [0, 1]."""
    record_input(directory)
    names = list_image_names(directory)
    record_skipped_subdirectories(directory)
    if not names:
        raise UserError(f"There are no images ({', '.join(FORMATS)}) directly in {directory}.")
    return torch.stack([read_image(directory / name, shape) for name in names])


def list_image_names(directory: Path) -> list[str]:
    """Return the names of the images directly in `directory`, and record its other files as skipped."""
    names = []
    for entry in list_entries(directory):
        if entry.is_dir():
            continue
        if entry.name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES):
            names.append(entry.name)
        else:
            record_skipped_file(entry.path, "its suffix is not that of a supported image format")
    return names


def record_skipped_subdirectories(directory: Path) -> None:
    """Record every subdirectory of `directory` as skipped."""
    for entry in list_entries(directory):
        if entry.is_dir():
            record_skipped_file(entry.path, f"only the images directly in {directory} are read")


def read_image(source: Path | IO[bytes], shape: Shape, name: str = "") -> Tensor:
    """Decode `source`, apply its EXIF orientation and fit it to `shape`. `name` identifies an open file in errors."""
    try:
        with Image.open(source, formats=FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _convert_to_array(image)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name or source} is not an image in one of {', '.join(FORMATS)}.") from error
    except Exception as error:  # a corrupt header or EXIF block can raise any exception
        raise UserError(f"{name or source} is not a readable image: {error}") from error
    return fit_images(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None], shape)[0]


def fit_images(images: Tensor, shape: Shape) -> Tensor:
    """Center-crop N x C x H x W `images` to the aspect ratio of `shape`, resize them, and convert their channels."""
    channels, height, width = shape
    if images.shape[1] != channels and {images.shape[1], channels} != {1, 3}:
        raise UserError(f"Images of {images.shape[1]} channels cannot be given {channels}: only 1 and 3 convert.")
    scale = min(images.shape[2] / height, images.shape[3] / width)
    for axis, size in ((2, height), (3, width)):
        crop_size = max(round(size * scale), 1)
        images = images.narrow(axis, (images.shape[axis] - crop_size) // 2, crop_size)
    if images.shape[2:] != (height, width):
        images = interpolate(images, (height, width), mode="bilinear", antialias=True).clamp(0, 1)
    if images.shape[1] > channels:
        images = (images * images.new_tensor(LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True).clamp(0, 1)
    return images.expand(-1, channels, -1, -1).contiguous()


def load_image_files(paths: Sequence[Path], shape: Shape, cache: Path) -> Tensor:
    """Return the images at `paths`, fitted to `shape`. They are decoded only if `cache` does not hold them."""
    return cache_images([shape, *map(get_file_key, paths)], (read_image(path, shape) for path in paths), cache)


def cache_images(key: Iterable[object], images: Iterable[Tensor], cache: Path) -> Tensor:
    """Return `images`, quantized to 8 bits and stacked. They are consumed only if `cache` has no entry for `key`."""

    def quantize_images() -> dict[str, Tensor]:
        return {"pixels": torch.stack([(image * 255).round().byte() for image in images])}

    return load_or_compute(cache / "pictures", key, quantize_images)["pixels"].float().div_(255)


def _convert_to_array(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion clips these modes at 255
        max_value = 1 if image.mode == "F" else 2**16 - 1
        pixels = np.asarray(image, np.float32) / max_value
        if not ((pixels >= 0) & (pixels <= 1)).all():
            raise ValueError(f"its values do not lie between 0 and {max_value}")
        return pixels
    if image.mode in ("1", "L", "LA"):
        return np.asarray(image.convert("L"), np.float32) / 255
    # The alpha channel is dropped, as in training pipelines.
    return np.asarray(image.convert("RGBA"))[..., :3].astype(np.float32) / 255
