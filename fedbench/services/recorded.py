"""A recognizer that looks up a service's recorded responses in a CSV file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fedbench.data.speech.corpus import Utterance
from fedbench.data.speech.index_files import AUDIO_SUFFIXES
from fedbench.data.speech.manifest_entries import PATH_HEADINGS
from fedbench.data.tables.packed import HashIndex, PackedRecords
from fedbench.data.tables.reader import iter_table
from fedbench.errors import UserError
from fedbench.tasks.transcripts import Answer

NAME_HEADINGS = ("utterance_id", "utterance_name", "utt_id", "utterance", "utt")
REQUIRED_COLUMNS = {
    "recording": (*PATH_HEADINGS, *NAME_HEADINGS, "recording", "recording_id", "name", "id"),
    # Next to any of the other headings, `text` is the reference transcript.
    "transcript": ("transcript", "transcription", "hypothesis", "prediction", "text"),
}
OPTIONAL_COLUMNS = {"name": NAME_HEADINGS, "confidence": ("confidence", "confidence_score", "conf")}
ABSOLUTE_PATH = re.compile(r"(\w+:)?/")  # also matches C:/ and s3://
MAX_NAMES_SHOWN = 5


class AnswerRow(NamedTuple):
    """The row number, and the cells of `REQUIRED_COLUMNS` and `OPTIONAL_COLUMNS`."""

    number: str
    recording: str
    transcript: str
    name: str
    confidence: str


class PackedAnswerRows(PackedRecords[AnswerRow]):
    """The rows of a transcript file, stored packed to save memory."""

    def build_record(self, fields: list[str]) -> AnswerRow:
        return AnswerRow(*fields)


class RecordedAnswers:
    """A recognizer whose answers are the rows of the CSV file at `path`, matched by utterance name or audio path."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, PackedAnswerRows()
        self.matched_utterances: dict[str, Utterance] = {}  # by row number, over all calls
        for table_row in iter_table(path, REQUIRED_COLUMNS, OPTIONAL_COLUMNS):
            self._parse_answer(row := AnswerRow(str(table_row.number), **table_row.cells))
            self.rows.append_fields(row)
        self._check_duplicates()
        self.by_stem = HashIndex((stem, index) for index, row in enumerate(self.rows) for stem in self._get_stems(row))

    def __call__(self, utterances: Sequence[Utterance]) -> list[Answer]:
        matches = [(utterance, self._find_rows(utterance)) for utterance in utterances]
        if missing := [utterance.name for utterance, rows in matches if not rows]:
            raise UserError(
                f"{self.path} has no row for {len(missing)} of the {len(utterances)} queried recordings, such as "
                f"{', '.join(missing[:MAX_NAMES_SHOWN])}. If the service returned no text, leave the transcript empty."
            )
        for utterance, (row, *_) in matches:
            first = self.matched_utterances.setdefault(row.number, utterance)
            if len({(item.path.resolve(), item.span, item.channel) for item in (first, utterance)}) > 1:
                raise UserError(
                    f"{self._locate_row(row)} names {row.recording}, which could be {first.path} or {utterance.path}. "
                    "Give each recording a row with its full path."
                )
        return [self._get_unique_answer(rows) for _, rows in matches]

    def _locate_row(self, row: AnswerRow) -> str:
        return f"Row {row.number} of {self.path}"

    def _parse_answer(self, row: AnswerRow) -> Answer:
        if not (text := row.confidence):
            return Answer(row.transcript)
        with suppress(ValueError):
            # No confidence reaches 1,000, so a comma is a decimal separator.
            confidence = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
            if 0 <= confidence <= 1:
                return Answer(row.transcript, confidence)
        raise UserError(
            f"{self._locate_row(row)} gives {row.recording} the confidence {text!r}. It should be a number from 0 to "
            "1, a percentage with its % sign, or empty."
        )

    def _get_unique_answer(self, rows: list[AnswerRow]) -> Answer:
        answer = self._parse_answer(rows[0])
        if row := next((row for row in rows[1:] if self._parse_answer(row) != answer), None):
            raise UserError(
                f"{self._locate_row(row)} gives {row.recording} another answer than row {rows[0].number}. Keep one."
            )
        return answer

    def _check_duplicates(self) -> None:
        """Raise `UserError` if rows that name the same recording have different answers."""
        by_recording = HashIndex((row.recording + row.name, index) for index, row in enumerate(self.rows))
        for indices in by_recording.iter_collisions():
            duplicates = defaultdict(list)
            for row in map(self.rows.__getitem__, indices):
                duplicates[row.recording, row.name].append(row)
            for rows in duplicates.values():
                self._get_unique_answer(rows)

    def _get_keys(self, row: AnswerRow) -> tuple[set[str], set[str]]:
        """Return the names that `row` gives its recording and, for a path on another machine, its stem's subpaths."""
        if not (row.recording or row.name):
            raise UserError(f"{self._locate_row(row)} has no recording.")
        if "\0" in (name := _normalize_path(row.recording or row.name)):
            raise UserError(f"{self._locate_row(row)} names {name!r}, but no path can hold a NUL character.")
        local_path = os.path.realpath(self.path.parent / name)
        is_remote = ABSOLUTE_PATH.match(name) and not Path(local_path).exists()
        subpaths = set(_iter_subpaths(_get_stem(name))) if is_remote else set()
        return {name, _normalize_path(local_path), _normalize_path(row.name or name)}, subpaths

    def _get_stems(self, row: AnswerRow) -> set[str]:
        names, subpaths = self._get_keys(row)
        return set(map(_get_stem, names)) | subpaths

    def _find_candidates(self, key: str) -> list[tuple[AnswerRow, set[str], set[str]]]:
        rows = map(self.rows.__getitem__, self.by_stem.find_candidates(_get_stem(key)))
        return [(row, *self._get_keys(row)) for row in rows]

    def _find_rows(self, utterance: Utterance) -> list[AnswerRow]:
        """Return the rows with the most specific match for `utterance`."""
        keys = [_normalize_path(utterance.name)]
        if utterance.span is None and utterance.channel is None:  # otherwise, other utterances share its file
            keys.append(_normalize_path(str(utterance.path.resolve())))
            keys += _iter_subpaths(_normalize_path(str(utterance.path.absolute())))
        for key in keys:
            candidates = self._find_candidates(key)
            exact = [row for row, names, _ in candidates if key in names]
            if rows := exact or [row for row, names, _ in candidates if _get_stem(key) in map(_get_stem, names)]:
                return rows
        return [row for row, _, subpaths in self._find_candidates(keys[0]) if _get_stem(keys[0]) in subpaths]


def _normalize_path(path: str) -> str:
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).as_posix()


def _get_stem(path: str) -> str:
    """Remove an audio suffix, since a service often receives a copy in another format."""
    suffix = PurePosixPath(path).suffix
    return path.removesuffix(suffix) if suffix.lower() in AUDIO_SUFFIXES else path


def _iter_subpaths(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
