"""Reader for the AT&T Database of Faces."""

import hashlib
import io
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from fedbench._internal.files import Folders
from fedbench.data.file_cache import download_file
from fedbench.data.inputs import find_input
from fedbench.errors import UserError

SUBJECT_COUNT, IMAGES_PER_SUBJECT = 40, 10
WIDTH, HEIGHT = 92, 112
MAX_FILE_BYTES = 2**20  # an image has 10 KB
NAMES = [f"s{subject + 1}/{index + 1}.pgm" for subject in range(SUBJECT_COUNT) for index in range(IMAGES_PER_SUBJECT)]
HINT = (
    "Get att_faces.zip from AT&T Laboratories Cambridge's archive, and put it (or its directories s1 to s40, in "
    "att_faces/) under FEDBENCH_DATA or data_dir=."
)


def read_att(folders: Folders, url: str, pixels_sha256: str) -> np.ndarray:
    """Return the images as 400 x 112 x 92 bytes, ordered by subject and image number.

    They come from the data directory of `folders` or else from `url`, and must have the checksum `pixels_sha256`.
    """

    def read_verified(source: Path) -> np.ndarray:
        root = _find_root(source)
        pixels = np.stack([_decode_image(root / name) for name in NAMES])
        if hashlib.sha256(pixels.tobytes()).hexdigest() != pixels_sha256:
            raise UserError(f"The faces in {source} are not the publisher's: their checksum differs.")
        return pixels

    source = find_input(folders, "att_faces", "att_faces.zip")
    return read_verified(source or download_file(url, folders.cache / "att_faces.zip", read_verified, HINT))


def _find_root(source: Path) -> Path | zipfile.Path:
    """Return the parent of the subject directories, which some copies wrap in one more directory."""
    try:
        root: Path | zipfile.Path = source if source.is_dir() else zipfile.Path(source)
        return next((child for child in root.iterdir() if (child / NAMES[0]).exists()), root)
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} is neither a directory nor a readable zip archive.") from error


def _decode_image(path: Path | zipfile.Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            image = Image.open(io.BytesIO(file.read(MAX_FILE_BYTES)))
        if image.size != (WIDTH, HEIGHT):
            raise ValueError(f"its size is {image.size}, not {(WIDTH, HEIGHT)}")
        return np.asarray(image.convert("L"))
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. The AT&T faces are s1/1.pgm to s40/10.pgm.") from error
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable AT&T image: {error}") from error
