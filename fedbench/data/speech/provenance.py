"""Recording which files a speech corpus uses, and which files of its directory it skips."""

import os
from collections.abc import Callable
from pathlib import Path

from fedbench._internal.files import is_hidden
from fedbench._internal.provenance import record_skipped_file
from fedbench.data.inputs import METADATA_PREFIXES, record_input
from fedbench.data.speech.corpus import Corpus
from fedbench.data.speech.index_files import AUDIO_SUFFIXES
from fedbench.data.tables.packed import HashIndex

MAX_RECORDED_INPUTS = 10_000  # utterances; a larger corpus is recorded by directory
MAX_NAMED_FILES = 1_000  # skipped in one directory; the others are counted


def record_audio_files(corpus: Corpus) -> None:
    """Record the audio files of `corpus` as inputs."""
    is_large, directories = len(corpus.utterances) > MAX_RECORDED_INPUTS, set()
    for utterance in corpus.utterances:
        if is_large and not utterance.path.is_symlink():
            directories.add(utterance.path.parent)
        else:
            record_input(utterance.path)
    record_input(*directories)


def record_unused_files(
    corpus: Corpus, root: Path, is_index_file: Callable[[Path], bool], archive: Path | None = None
) -> None:
    """Record as skipped every file below `root` that is neither an utterance's audio nor an index file.

    Args:
        corpus: What was read from `root`.
        root: The directory to search.
        is_index_file: Whether a file belongs to the corpus although it is not audio.
        archive: What `root` was unpacked from, if it is in the cache. It replaces `root` in the recorded paths.
    """
    utterances = corpus.utterances
    by_identity = HashIndex((_get_identity(item.path), index) for index, item in enumerate(utterances))
    visited: set[Path] = set()

    def is_used(path: Path) -> bool:
        identity = _get_identity(path)
        return any(_get_identity(utterances[index].path) == identity for index in by_identity.find_candidates(identity))

    def record_directory(directory: Path) -> None:
        visited.add(directory.resolve())
        label, skipped_count = (archive or root) / directory.relative_to(root), 0
        for entry in os.scandir(directory):
            path = directory / entry.name
            if entry.name.startswith(METADATA_PREFIXES):
                continue
            if entry.is_symlink() and not archive:
                record_input(path)
            if entry.is_dir() and not is_hidden(entry.name):
                if path.resolve() not in visited and os.access(path, os.R_OK):
                    record_directory(path)
            elif not is_index_file(path) and not is_used(path):
                skipped_count += 1
                if skipped_count <= MAX_NAMED_FILES:
                    is_audio = path.suffix.lower() in AUDIO_SUFFIXES
                    reason = "no utterance refers to it" if is_audio else "it is not audio or an index that was read"
                    record_skipped_file(label / entry.name, reason)
        if skipped_count > MAX_NAMED_FILES:
            record_skipped_file(label / "*", f"no utterance refers to {skipped_count - MAX_NAMED_FILES:,} more files")

    record_directory(root)


def _get_identity(path: Path) -> str:
    """Return the device and inode, which are equal for all paths to a file."""
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return f"{status.st_dev}:{status.st_ino}"
