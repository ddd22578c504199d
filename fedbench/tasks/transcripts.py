"""Transcripts, their normalization and their edit distances. This module does not import torch."""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein


@dataclass(frozen=True)
class Answer:
    """A recognizer's transcript `text`, and its `confidence` in [0, 1] if it gives one."""

    text: str
    confidence: float | None = None


class Hypothesis(NamedTuple):
    """The decoded `text` of one chunk, and the non-empty list of its tokens' `log_probabilities`."""

    text: str
    log_probabilities: list[float]


def normalize_text(text: str) -> str:
    """Return `text` in lowercase without punctuation, so that a recognizer's formatting is not counted as error."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    kept = "".join(char if char == "'" or unicodedata.category(char)[0] in "LMN" else " " for char in folded)
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", " ", kept).split())


def count_character_errors(reference: str, hypothesis: str) -> int:
    """Return the edit distance between `reference` and `hypothesis`, in characters."""
    return Levenshtein.distance(reference, hypothesis)


def count_word_errors(reference: str, hypothesis: str) -> int:
    """Return the edit distance between `reference` and `hypothesis`, in words."""
    return Levenshtein.distance(reference.split(), hypothesis.split())
