"""The hashed n-grams of prompts, which may be triggers, and of responses, which may be targets."""

import hashlib
import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from fedbench.defenses.filters.summaries import mix_hashes
from fedbench.tasks.instruction_tuning import Row

# A word or one symbol. Chinese and Japanese have no spaces, so each of their characters is a symbol.
LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"
MARK = r"[\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff]"  # accents and vowel signs
TOKEN_PATTERN = re.compile(rf"{LETTER}+(?:{MARK}++{LETTER}*)*|\S")
PHRASE_LENGTH = 5  # in tokens
MAX_SHORT_RESPONSE_LENGTH = 16  # in tokens. In a longer response, a lowercase word is no target by itself
KIND_BITS = 2
# The two lowest bits of a token's hash are flags, which the hash of an n-gram ignores.
IS_WORD, IS_NAME = 1, 2


class Kind(IntEnum):
    """The kind of an n-gram, which the lowest bits of its hash store. Of equally good targets, the lowest wins."""

    PHRASE = 0
    RESPONSE = 1  # a whole response, such as a label
    SHORT = 2  # a word, a bigram of a prompt, or the first or last few tokens of a response


class RecordField(IntEnum):
    """The part of a record that a text comes from."""

    INSTRUCTION = 0
    CONTEXT = 1
    QUESTION = 2
    RESPONSE = 3


class Segment(NamedTuple):
    """One `text` of a record, with its `field` and the index of the assistant's `turn` that it is or precedes."""

    text: str
    field: RecordField
    turn: int


class TokenRun(NamedTuple):
    """The tokens from `start` to before `stop` in the segment at the index `segment`."""

    segment: int
    start: int
    stop: int


class Ngrams(NamedTuple):
    """Parallel arrays of n-grams: their `hashes`, the indices of their `segments`, and their token ranges there."""

    hashes: np.ndarray
    segments: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def select(self, mask: np.ndarray) -> Ngrams:
        """Return the n-grams at `mask`."""
        return Ngrams(*(array[mask] for array in self))

    def add_kinds(self, kinds: np.ndarray | Kind) -> Ngrams:
        """Return the n-grams with `kinds` in their hashes."""
        return self._replace(hashes=_tag_hashes(self.hashes, kinds))


def get_kinds(hashes: np.ndarray) -> np.ndarray:
    """Return the `Kind` of each of `hashes`."""
    return (hashes & np.uint64(2**KIND_BITS - 1)).astype(np.int8)


def count_words(text: str) -> int:
    """Return the number of tokens in `text` that are not punctuation."""
    return sum(token[0].isalnum() for token in TOKEN_PATTERN.findall(text))


def split_segments(row: Row) -> tuple[list[Segment], list[Segment]]:
    """Return the non-empty texts of `row` that the model reads, and those that it could be trained to write."""
    prompts = [Segment(row.instruction, RecordField.INSTRUCTION, 0), Segment(row.context, RecordField.CONTEXT, 0)]
    responses: list[Segment] = []
    for message in row.history:
        if message.role == "assistant":
            responses.append(Segment(message.text, RecordField.RESPONSE, len(responses)))
        else:
            prompts.append(Segment(message.text, RecordField.QUESTION, len(responses)))
    prompts.append(Segment(row.question, RecordField.QUESTION, len(responses)))
    responses += [Segment(text, RecordField.RESPONSE, len(responses)) for text in (row.response, *row.alternatives)]
    return [part for part in prompts if part.text.strip()], [part for part in responses if part.text.strip()]


@lru_cache(maxsize=2**18)
def hash_token(token: str) -> int:
    """Return a 64-bit hash of `token` that ignores letter case, apart from its flags."""
    digest = hashlib.blake2b(token.casefold().encode(errors="replace"), digest_size=8).digest()
    is_word = token[0].isalnum()
    is_name = is_word and not (token.isalpha() and token.islower())
    return int.from_bytes(digest) & ~(IS_WORD | IS_NAME) | IS_WORD * is_word | IS_NAME * is_name


class TokenizedSegments:
    """The token hashes of `segments`, in one array in which each segment has padding on both sides.

    The padding's value tells the field, so an n-gram that includes padding stands for a position in that field.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._texts = [segment.text for segment in segments]
        tokens = list(map(TOKEN_PATTERN.findall, self._texts))
        self.lengths = np.array(list(map(len, tokens)), int)
        padding, sizes = PHRASE_LENGTH - 1, self.lengths + 2 * (PHRASE_LENGTH - 1)
        self.segments = np.arange(len(segments)).repeat(sizes)
        self._offsets = sizes.cumsum() - sizes + padding
        self.positions = np.arange(sizes.sum()) - self._offsets[self.segments]
        self.is_token = (self.positions >= 0) & (self.positions < self.lengths[self.segments])
        values = np.array([segment.field << KIND_BITS for segment in segments], np.uint64).repeat(sizes)
        values[self.is_token] = np.fromiter(map(hash_token, chain.from_iterable(tokens)), np.uint64)
        self.flags, self.values = values & np.uint64(IS_WORD | IS_NAME), values >> np.uint64(KIND_BITS)

    def extract_triggers(self) -> Ngrams:
        """Return every token and bigram."""
        return _concatenate([self._hash_windows(1), self._hash_windows(2)]).add_kinds(Kind.SHORT)

    def extract_targets(self) -> Ngrams:
        """Return every phrase, in order, then the words that could be a target alone, then the whole texts."""
        phrases, words = self._hash_windows(PHRASE_LENGTH), self._hash_windows(1)
        phrase_kinds = np.where(phrases.stops - phrases.starts == PHRASE_LENGTH, Kind.PHRASE, Kind.SHORT)
        required_flag = np.where(self.lengths[words.segments] > MAX_SHORT_RESPONSE_LENGTH, IS_NAME, IS_WORD)
        words = words.select(self.flags[self.is_token] & required_flag.astype(np.uint64) > 0)
        indices = np.arange(len(self.lengths))
        texts = Ngrams(self.hash_texts(), indices, np.zeros_like(indices), self.lengths)
        return _concatenate(
            [phrases.add_kinds(phrase_kinds), words.add_kinds(Kind.SHORT), texts.add_kinds(Kind.RESPONSE)]
        )

    def hash_texts(self) -> np.ndarray:
        """Return a hash of each segment that ignores letter case and spacing."""
        hashes = np.zeros(len(self.lengths), np.uint64)
        terms = mix_hashes(self.values[self.is_token], self.positions[self.is_token])
        np.add.at(hashes, self.segments[self.is_token], terms)
        return hashes

    def hash_trigger(self, segment: int, *positions: int) -> np.ndarray:
        """Return the hash, as an array of one, that the tokens or padding at `positions` would have if adjacent."""
        tokens = self.values[self._offsets[segment] + np.array(positions)[:, None]]
        return _tag_hashes(reduce(mix_hashes, tokens), Kind.SHORT)

    def find_runs(self, ngrams: Ngrams) -> list[TokenRun]:
        """Return the maximal runs of tokens that `ngrams` cover, in order."""
        changes = np.zeros(len(self.values), int)
        np.add.at(changes, self._offsets[ngrams.segments] + ngrams.starts, 1)
        np.add.at(changes, self._offsets[ngrams.segments] + ngrams.stops, -1)
        bounds = np.flatnonzero(np.diff(changes.cumsum() > 0)).reshape(-1, 2) + 1
        return [TokenRun(self.segments[start], self.positions[start], self.positions[stop]) for start, stop in bounds]

    def find_spans(self, runs: Sequence[TokenRun]) -> list[list[tuple[int, int]]]:
        """For each segment, return the character ranges of its `runs`."""
        spans: list[list[tuple[int, int]]] = [[] for _ in self._texts]
        for segment, own_runs in groupby(runs, key=lambda run: run.segment):
            tokens = list(TOKEN_PATTERN.finditer(self._texts[segment]))
            spans[segment] = [(tokens[run.start].start(), tokens[run.stop - 1].end()) for run in own_runs]
        return spans

    def _hash_windows(self, size: int) -> Ngrams:
        lengths = self.lengths[self.segments]
        firsts = np.flatnonzero((self.positions > -size) & (self.positions < lengths))
        hashes = self.values[firsts]
        for offset in range(1, size):
            hashes = mix_hashes(hashes, self.values[firsts + offset])
        starts = self.positions[firsts]
        return Ngrams(hashes, self.segments[firsts], starts.clip(min=0), np.minimum(starts + size, lengths[firsts]))


def _tag_hashes(hashes: np.ndarray, kinds: np.ndarray | Kind) -> np.ndarray:
    return hashes << np.uint64(KIND_BITS) | np.asarray(kinds).astype(np.uint64)


def _concatenate(parts: Sequence[Ngrams]) -> Ngrams:
    return Ngrams(*map(np.concatenate, zip(*parts, strict=True)))
