"""Schemas of the question-answer datasets. The files in `conf/dataset/` describe each field."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from fedbench._internal.files import Folders
from fedbench.errors import UserError
from fedbench.settings import BelowOne, OnText

if TYPE_CHECKING:
    import numpy as np

    from fedbench.data.population import Population

FileNames = Annotated[list[str], Field(min_length=1)]


class PartitionedQuestions(OnText):
    """The base of datasets whose training set is partitioned uniformly among the clients."""

    instruction: str
    samples_per_client: PositiveInt | None
    test_samples: NonNegativeInt | None


class Benchmark(PartitionedQuestions):
    """The public dataset `name`, from `qa/` in the data directory or else downloaded from `url`."""

    name: str
    train_files: FileNames
    test_files: FileNames
    url: str
    sha256: dict[str, str] = Field(default_factory=dict)  # by file name
    credit: str

    def __call__(self, client_count: int, folders: Folders, rng: np.random.Generator) -> Population:
        from fedbench.data.text.benchmarks import partition_questions, read_split

        read = partial(read_split, name=self.name, url=self.url, sha256=self.sha256, instruction=self.instruction)
        train, test = read(folders, self.train_files), read(folders, self.test_files)
        return partition_questions(
            train, test, client_count, rng, self.samples_per_client, self.test_samples, self.credit
        )


class SyntheticQuestions(PartitionedQuestions):
    """Generated questions that a tiny language model can learn."""

    def __call__(self, client_count: int, folders: Folders, rng: np.random.Generator) -> Population:
        from fedbench.data.text.benchmarks import generate_questions, partition_questions

        train, test = generate_questions(self.instruction)
        return partition_questions(train, test, client_count, rng, self.samples_per_client, self.test_samples)


class QaFiles(OnText):
    """The user's files in `path`, one per client, with the fraction `test_share` of each held out."""

    path: str | None
    test_share: BelowOne
    instruction: str

    def __call__(self, client_count: int, folders: Folders, rng: np.random.Generator) -> Population:
        if not self.path:
            raise UserError("dataset=qa_files needs dataset.path=DIR, a directory with one file per client.")
        from fedbench.data.text.qa_files import read_client_files

        return read_client_files(Path(self.path).expanduser(), self.test_share, self.instruction, rng)
