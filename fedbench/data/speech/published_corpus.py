"""Locating a published corpus in the data directory, unpacking it, or downloading it."""

import logging
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from fedbench._internal.cache import compute_fingerprint
from fedbench._internal.files import Folders, check_size
from fedbench.data.file_cache import build_directory_once, check_digest, download_file, get_file_key
from fedbench.data.inputs import find_input, record_input
from fedbench.data.speech.corpus import Corpus, Utterance, build_corpus
from fedbench.data.speech.index_files import AUDIO_SUFFIXES, glob_visible
from fedbench.data.speech.provenance import record_audio_files, record_unused_files
from fedbench.errors import UserError

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_ROOT_DEPTH = 4  # directories that a copy may wrap around the corpus
MAX_EXPANSION_RATIO, EXTRA_BYTES = 100, 2**30  # bound an archive's unpacked size; audio hardly compresses
BLOCK_BYTES = 4096  # the disk usage of an empty file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishedCorpus:
    """How to find and read a published corpus.

    Attributes:
        names: The names of its directory or archive in the data directory, in order of preference.
        marker: A glob pattern, relative to its root directory, that identifies the root.
        iter_utterances: Yields its utterances, given the root directory.
        origin: The start of a sentence that says where to get it.
        credit: The attribution that reports print.
    """

    names: tuple[str, ...]
    marker: str
    iter_utterances: Callable[[Path], Iterable[Utterance]]
    origin: str
    credit: str

    @property
    def hint(self) -> str:
        """How to provide the corpus manually."""
        return f"{self.origin}, and put it, packed or not, in {self.names[0]}/ under FEDBENCH_DATA or data_dir=."

    def read(self, folders: Folders, url: str = "", sha256: str = "") -> Corpus:
        """Read the copy in the data directory of `folders`, or else download `url` and verify it against `sha256`."""
        source = find_input(folders, *(name + suffix for name in self.names for suffix in ("", *ARCHIVE_SUFFIXES)))
        root = self._open_local_copy(source, folders.cache) if source else self._download(url, sha256, folders.cache)
        if not root:
            raise UserError(
                f"{source or url} does not hold {self.names[0]}: nothing matches {self.marker}. {self.hint}"
            )
        corpus = build_corpus(self.iter_utterances(root), root, self.credit)
        if source:
            archive = None if root.is_relative_to(source) else source
            if not archive:
                record_audio_files(corpus)
            # The many metadata files of a published corpus are not reported as skipped.
            record_unused_files(corpus, root, lambda path: path.suffix.lower() not in AUDIO_SUFFIXES, archive)
        return corpus

    def _open_local_copy(self, source: Path, cache: Path) -> Path | None:
        """Return the root. `source` is an unpacked copy, an archive, or a directory of archives to unpack together."""
        if root := self._find_root(source):
            return root
        files = [source] if source.is_file() else glob_visible(source, "*")
        if not (archives := [path for path in files if path.name.endswith(ARCHIVE_SUFFIXES)]):
            return None
        record_input(*archives)
        return self._build_cached_copy(cache, map(get_file_key, archives), partial(_unpack_archives, archives))

    def _download(self, url: str, sha256: str, cache: Path) -> Path | None:
        if not url:
            raise UserError(f"{self.names[0]} is not in the data directory. {self.hint}")
        path, verify = cache / "speech" / "downloads" / PurePosixPath(url).name, partial(check_digest, expected=sha256)

        def download_and_unpack(directory: Path) -> None:
            _unpack_archives([download_file(url, path, verify, self.hint)], directory)

        return self._build_cached_copy(cache, [sha256], download_and_unpack)

    def _build_cached_copy(self, cache: Path, key: Iterable[object], unpack: Callable[[Path], None]) -> Path | None:
        directory = cache / "speech" / f"{self.names[0]}-{compute_fingerprint(key)[:16]}"
        return self._find_root(build_directory_once(directory, unpack))

    def _find_root(self, directory: Path) -> Path | None:
        for depth in range(MAX_ROOT_DEPTH + 1):
            if matches := glob_visible(directory, "*/" * depth + self.marker):
                return matches[0].parents[self.marker.count("/")]
        return None


def _unpack_archives(paths: Sequence[Path], directory: Path) -> None:
    for path in paths:
        log.info("Unpacking %s", path)
        try:
            with tarfile.open(path) as archive:
                archive.extractall(directory, _iter_members_within_limit(archive, path), filter="data")
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise UserError(f"{path} cannot be unpacked: {error}") from error


def _iter_members_within_limit(archive: tarfile.TarFile, path: Path) -> Iterator[tarfile.TarInfo]:
    size, limit = 0, EXTRA_BYTES + MAX_EXPANSION_RATIO * path.stat().st_size
    for member in archive:
        size += BLOCK_BYTES + member.size
        check_size(f"Unpacked, {path}", size, limit, "If you trust it, unpack it yourself.")
        yield member
