"""Reading a corpus's index files, and finding the audio files that they name."""

import unicodedata
from pathlib import Path

from fedbench._internal.files import is_hidden
from fedbench.data.tables.reader import iter_numbered_lines
from fedbench.errors import UserError

AUDIO_SUFFIXES = (".wav", ".flac", ".sph", ".ogg", ".opus", ".mp3")  # in order of preference: lossless first


def read_index(path: Path) -> dict[str, str]:
    """Map the first word of each line of `path` to the rest of the line, which may be empty."""
    values: dict[str, str] = {}
    for number, line in iter_numbered_lines(path):
        key = line.split(maxsplit=1)[0]
        value = line.removeprefix(key).lstrip()
        if values.setdefault(key, value) != value:
            raise UserError(f"Line {number} of {path} lists {key} again, with another value.")
    return values


def glob_visible(directory: Path, pattern: str, *, case_sensitive: bool | None = None) -> list[Path]:
    """Return the sorted matches of `pattern` in `directory`, except hidden ones. `case_sensitive` is `Path.glob`'s."""
    depth = pattern.count("/") + 1
    matches = directory.glob(pattern, case_sensitive=case_sensitive)
    return sorted(path for path in matches if not any(map(is_hidden, path.parts[-depth:])))


def find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory` under any Unicode normalization, since macOS often stores NFD names."""
    variants = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return next((directory / variant for variant in variants if (directory / variant).is_file()), None)


def list_audio_files(directory: Path) -> dict[str, Path]:
    """Return the audio files in `directory` by lowercase stem, since copies of a corpus differ in format and case."""
    files = [path for path in glob_visible(directory, "*") if path.suffix.lower() in AUDIO_SUFFIXES]
    files.sort(key=lambda path: AUDIO_SUFFIXES.index(path.suffix.lower()), reverse=True)
    return {path.stem.lower(): path for path in files}


def get_audio_file(stem: str, audio_files: dict[str, Path], index_path: Path) -> Path:
    """Look up `stem`, which `index_path` lists, in `audio_files`, a result of `list_audio_files`."""
    if stem.lower() not in audio_files:
        raise UserError(f"{index_path} lists {stem}, but there is no such recording ({', '.join(AUDIO_SUFFIXES)}).")
    return audio_files[stem.lower()]
