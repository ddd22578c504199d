"""A speech corpus as its index files list it. No audio is decoded here."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fedbench.data.tables.packed import PackedRecords, sort_indices
from fedbench.errors import UserError


@dataclass(frozen=True)
class Utterance:
    """One transcribed recording.

    Attributes:
        name: An identifier that is unique within the corpus.
        speaker: The speaker's identifier.
        text: The transcript, not normalized.
        path: The audio file.
        span: The start and end in seconds. None is the whole file.
        channel: The 0-based channel index. None averages all channels.
        max_sample_rate: Audio at a higher rate is first downsampled to this rate.
    """

    name: str
    speaker: str
    text: str
    path: Path
    span: tuple[float, float] | None = None
    channel: int | None = None
    max_sample_rate: int | None = None


@dataclass(frozen=True)
class Corpus:
    """The `utterances` of a corpus, sorted by speaker and then by name, and the `credit` that reports print."""

    utterances: Sequence[Utterance]
    credit: str = ""


class PackedUtterances(PackedRecords[Utterance]):
    """Stores each directory once, since an absolute path can be longer than the manifest row that gave it."""

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        super().__init__()
        directory_indices: dict[str, int] = {}
        for utterance in utterances:
            directory, file_name = os.path.split(utterance.path)
            fields = [utterance.speaker, utterance.name, utterance.text]
            fields.append(str(directory_indices.setdefault(directory, len(directory_indices))))
            fields.append("" if utterance.name.rpartition("/")[2] == file_name else file_name)
            if (extra := (utterance.span, utterance.channel, utterance.max_sample_rate)) != (None, None, None):
                fields.append(json.dumps(extra))
            self.append_fields(fields)
        self.directories = list(directory_indices)

    def build_record(self, fields: list[str]) -> Utterance:
        speaker, name, text, directory_index, file_name, *extra = fields
        span, channel, max_sample_rate = json.loads(extra[0]) if extra else (None, None, None)
        path = Path(self.directories[int(directory_index)], file_name or name.rpartition("/")[2])
        return Utterance(name, speaker, text, path, span and tuple(span), channel, max_sample_rate)


def build_corpus(
    utterances: Iterable[Utterance],
    source: Path,
    credit: str = "",
    describe_conflict: Callable[[int, int], str] | None = None,
) -> Corpus:
    """Sort and deduplicate `utterances`, since the subsets of a corpus can overlap.

    Args:
        utterances: The utterances in any order.
        source: Identifies the corpus in errors.
        credit: The attribution that reports print.
        describe_conflict: Returns the error message for two indices of `utterances` that share a name but differ.
    """
    if not (packed := PackedUtterances(utterances)):
        raise UserError(f"{source} lists no recordings.")

    def get_name(index: int) -> str:
        return packed.get_fields(index)[1]

    def iter_unique_indices() -> Iterator[int]:
        for name, group in groupby(sort_indices(range(len(packed)), get_name), get_name):
            first_index, *other_indices = group
            for index in other_indices:
                first, other = packed[first_index], packed[index]
                if len({(item.speaker, item.text, item.span, item.channel) for item in (first, other)}) > 1:
                    message = f"{source} has two utterances named {name}, in {first.path} and {other.path}."
                    raise UserError(describe_conflict(first_index, index) if describe_conflict else message)
            yield first_index

    order = sort_indices(iter_unique_indices(), lambda index: packed.get_fields(index)[0])
    return Corpus(packed.select_records(order), credit)
