"""Reader for the user's recordings, which detects their layout."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

from fedbench.data.inputs import record_input
from fedbench.data.speech.corpora import LIBRISPEECH_TRANSCRIPTS, iter_librispeech_utterances
from fedbench.data.speech.corpus import Corpus, build_corpus
from fedbench.data.speech.index_files import glob_visible
from fedbench.data.speech.kaldi import INDEX_NAMES, iter_kaldi_utterances
from fedbench.data.speech.manifest import CLIP_DIRECTORY, read_manifest
from fedbench.data.speech.manifest_entries import is_manifest
from fedbench.data.speech.provenance import record_audio_files, record_unused_files
from fedbench.data.tables.json_files import JSON_SUFFIXES
from fedbench.data.tables.reader import TABLE_SUFFIXES
from fedbench.errors import UserError

COMMON_VOICE_MANIFEST = "validated.tsv"  # train.tsv, dev.tsv and test.tsv are subsets of it


def read_speech_files(source: Path, setting: str = "dataset.path", data_root: Path | None = None) -> Corpus:
    """Read a corpus in any supported layout.

    Args:
        source: A manifest, or a directory that holds a manifest or a Kaldi, LibriSpeech or Common Voice corpus.
        setting: The config key that gave `source`, for error messages.
        data_root: See `read_manifest`.
    """
    if not source.exists():
        raise UserError(f"{setting}={source} does not exist.")
    record_input(source)
    if source.is_dir():
        corpus, is_index_file = _read_directory(source, setting, data_root)
        record_unused_files(corpus, source, is_index_file)
    else:
        corpus = read_manifest(source, data_root)
    record_audio_files(corpus)
    return corpus


def _read_directory(directory: Path, setting: str, data_root: Path | None) -> tuple[Corpus, Callable[[Path], bool]]:
    """Return the corpus, and a predicate for the index files that were read."""

    def read_kaldi(parts: list[Path]) -> tuple[Corpus, Callable[[Path], bool]]:
        corpus = build_corpus(chain.from_iterable(map(iter_kaldi_utterances, parts)), directory)
        return corpus, lambda path: path.name in INDEX_NAMES and path.parent in parts

    if (directory / "wav.scp").exists():
        return read_kaldi([directory])
    tables = _find_files(directory, TABLE_SUFFIXES)
    manifests = _find_common_voice(directory, "") or list(filter(is_manifest, tables))
    if not manifests:
        if index_paths := glob_visible(directory, "*/wav.scp"):
            return read_kaldi([path.parent for path in index_paths])
        if next(iter_librispeech_utterances(directory), None):
            corpus = build_corpus(iter_librispeech_utterances(directory), directory)
            return corpus, lambda path: path.match(LIBRISPEECH_TRANSCRIPTS)
        manifests = (
            list(filter(is_manifest, _find_files(directory, JSON_SUFFIXES)))
            or _find_common_voice(directory, "*/")  # a release has one directory per language
            or _find_common_voice(directory, "*/*/")
            or tables[:1]  # reading it reports the missing columns
        )
    if not manifests:
        raise UserError(
            f"{directory} is not a Kaldi data directory (wav.scp, text, utt2spk), a LibriSpeech tree (*.trans.txt) or "
            "a Common Voice release (validated.tsv, clips/), and holds no CSV of path,speaker,text and no NeMo or "
            "SpeechBrain manifest."
        )
    if len(manifests) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in manifests)
        raise UserError(f"{directory} holds several manifests: {names}. Name one in {setting}.")
    return read_manifest(manifests[0], data_root), manifests.__contains__


def _find_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for suffix in suffixes for path in glob_visible(directory, f"*{suffix}", case_sensitive=False))


def _find_common_voice(directory: Path, prefix: str) -> list[Path]:
    manifests = glob_visible(directory, prefix + COMMON_VOICE_MANIFEST)
    return [path for path in manifests if (path.parent / CLIP_DIRECTORY).is_dir()]
