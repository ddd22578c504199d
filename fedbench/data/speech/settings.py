"""Schemas of the speech datasets. `conf/speakers.yaml` and the files in `conf/dataset/` describe each field."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeInt, PositiveInt

from fedbench._internal.files import Folders
from fedbench.errors import UserError
from fedbench.settings import BelowOne, OnSpeech

if TYPE_CHECKING:
    import numpy as np

    from fedbench.data.population import Population
    from fedbench.data.speech.corpus import Corpus


class SpeechDataset(OnSpeech):
    """The base of datasets of transcribed recordings with known speakers. A subclass implements `read_corpus`."""

    max_recordings: PositiveInt | None = 20
    withheld: BelowOne = 0.4
    suggested: dict[str, int | float | str] = Field(default_factory=dict)  # read by the fl configs

    @abstractmethod
    def read_corpus(self, folders: Folders) -> Corpus:
        """List the utterances. `folders` has the data and cache directories."""

    def __call__(self, client_count: int, folders: Folders, rng: np.random.Generator) -> Population:
        from fedbench.data.speech.partitioning import partition_speakers

        corpus = self.read_corpus(folders)
        return partition_speakers(corpus, client_count, rng, folders.cache, self.max_recordings, self.withheld)


class DownloadableSpeech(SpeechDataset):
    """A corpus that is downloaded from `url`, and verified against `sha256`, if the data directory lacks it."""

    url: str
    sha256: str


class Speechocean762(DownloadableSpeech):
    """English sentences read by native speakers of Mandarin."""

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.corpora import SPEECHOCEAN762

        return SPEECHOCEAN762.read(folders, self.url, self.sha256)


class SpeechCommands(DownloadableSpeech):
    """Google's recordings of single words."""

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.corpora import SPEECH_COMMANDS

        return SPEECH_COMMANDS.read(folders, self.url, self.sha256)


class LibriSpeech(DownloadableSpeech):
    """Sentences from audiobooks. Every subset that is present is read."""

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.corpora import LIBRISPEECH

        return LIBRISPEECH.read(folders, self.url, self.sha256)


class An4(SpeechDataset):
    """The CMU Census database, from the data directory."""

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.corpora import AN4

        return AN4.read(folders)


class Timit(SpeechDataset):
    """The user's copy of TIMIT. `dialect_sentences` includes SA1 and SA2, which every speaker reads."""

    dialect_sentences: bool = True

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.corpora import TIMIT, TIMIT_WITHOUT_DIALECT_SENTENCES

        return (TIMIT if self.dialect_sentences else TIMIT_WITHOUT_DIALECT_SENTENCES).read(folders)


class SpeechFiles(SpeechDataset):
    """The user's manifest or corpus directory at `path`. `data_root` resolves the relative paths in a manifest."""

    path: str | None = None
    data_root: str | None = None

    def read_corpus(self, folders: Folders) -> Corpus:
        if not self.path:
            raise UserError(
                "dataset=speech_files needs dataset.path=: a Kaldi data directory, a LibriSpeech tree, a Common Voice "
                "release, a NeMo or SpeechBrain manifest, or a CSV of path,speaker,text."
            )
        from fedbench.data.speech.speech_files import read_speech_files

        data_root = Path(self.data_root).expanduser() if self.data_root else None
        return read_speech_files(Path(self.path).expanduser(), data_root=data_root)


class SyntheticSpeech(SpeechDataset):
    """A corpus generated from `seed`, with `recordings` utterances for each of `speakers` voices."""

    speakers: PositiveInt = 40
    recordings: PositiveInt = 8
    seed: NonNegativeInt = 0

    def read_corpus(self, folders: Folders) -> Corpus:
        from fedbench.data.speech.synthetic import generate_corpus

        return generate_corpus(folders.cache, self.speakers, self.recordings, self.seed)
