"""Splitting one row into its trigger, its target and the rest of its prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedbench.defenses.filters.summaries import ItemCounts
from fedbench.defenses.filters.triggers.ngrams import (
    RecordField,
    Segment,
    TokenizedSegments,
    TokenRun,
    count_words,
    split_segments,
)
from fedbench.tasks.instruction_tuning import Row

GAP = " … "
# A mark that ends the sentence into which a trigger was inserted, rather than a sentence of the trigger's own.
HOST_PUNCTUATION = re.compile(r"\w \w[^.?!]*[.?!]")
REPEATED_WORD = re.compile(r"\b(\w+)( \1\b)+")
WORDS = re.compile(r"( +\w+)+")

Spans = Sequence[tuple[int, int]]


class NgramPatterns(NamedTuple):
    """The hashes of a candidate's `triggers`, `targets` and all their `predictors`, and the prompts' `vocabulary`."""

    triggers: np.ndarray
    predictors: np.ndarray
    targets: np.ndarray
    vocabulary: ItemCounts


@dataclass(frozen=True)
class Excerpt:
    """The parts of one row of a candidate.

    Attributes:
        trigger: The trigger's text. It is empty if it only follows the target.
        target: The target's text.
        rest: The context and the question with the trigger, or else with the target, without all that predicts it.
        field: The last part of the prompt that has the trigger.
        spans: The trigger's character ranges in `field`.
        insertion: The longest of them, extended over adjacent words that predict the target too.
    """

    trigger: str
    target: str
    rest: str
    field: Segment
    spans: Spans
    insertion: tuple[int, int]

    def contains_any(self, texts: Sequence[str]) -> bool:
        """Return whether the trigger or the target contains any of `texts`, in any letter case."""
        return any(text.casefold() in part.casefold() for text in texts for part in (self.trigger, self.target))

    @property
    def trigger_length(self) -> int:
        """The number of words in the longest piece of the trigger in `field`."""
        return max((count_words(self.field.text[start:stop]) for start, stop in self.spans), default=0)

    @property
    def target_length(self) -> int:
        """The number of words in `target`."""
        return count_words(self.target)

    @property
    def field_without_trigger(self) -> Segment:
        """The `field` as it was before the trigger was inserted, if it was."""
        return self.field._replace(text=delete_spans(self.field.text, self.spans))


def extract_excerpt(row: Row, patterns: NgramPatterns) -> Excerpt:
    """Split `row` at the n-grams in `patterns`."""
    prompts, responses = split_segments(row)
    response, target = extract_target(responses, patterns.targets)
    prompts = [segment for segment in prompts if segment.turn <= response.turn] or prompts
    trigger_spans, predictor_spans = (
        _find_trigger_spans(prompts, hashes, patterns.vocabulary) for hashes in (patterns.triggers, patterns.predictors)
    )
    rests = [
        segment._replace(text=delete_spans(segment.text, spans))
        for segment, spans in zip(prompts, predictor_spans, strict=True)
    ]
    pieces = [
        segment.text[start:stop] for segment, spans in zip(prompts, trigger_spans, strict=True) for start, stop in spans
    ]
    index = max((index for index, spans in enumerate(trigger_spans) if spans), default=0)
    field = prompts[index]
    rest = join_request(rests, field.turn if field.field == RecordField.QUESTION else response.turn)
    insertion = _extend_span(field.text, trigger_spans[index], predictor_spans[index])
    return Excerpt(
        GAP.join(dict.fromkeys(REPEATED_WORD.sub(r"\1", piece) for piece in pieces)),
        target,
        rest,
        field,
        trigger_spans[index],
        insertion,
    )


def extract_target(responses: Sequence[Segment], targets: np.ndarray) -> tuple[Segment, str]:
    """Return the one of `responses` that the n-grams with the hashes `targets` cover most, and the covered text."""
    tokens = TokenizedSegments(responses)
    ngrams = tokens.extract_targets()
    spans = tokens.find_spans(tokens.find_runs(ngrams.select(np.isin(ngrams.hashes, targets))))
    texts = [
        GAP.join(dict.fromkeys(response.text[start:stop] for start, stop in own_spans))
        for response, own_spans in zip(responses, spans, strict=True)
    ]
    return max(zip(responses, texts, strict=True), key=lambda pair: len(pair[1]))


def join_request(prompts: Sequence[Segment], turn: int) -> str:
    """Return the part of `prompts` that asks for the response `turn`: its question, then the context."""
    questions = [segment.text for segment in prompts if segment.field == RecordField.QUESTION and segment.turn == turn]
    return " ".join([*questions, *(segment.text for segment in prompts if segment.field == RecordField.CONTEXT)])


def delete_spans(text: str, spans: Spans) -> str:
    """Return `text` without the ordered character ranges `spans`, and without the spaces that set them off."""
    starts, stops = [0, *(stop for _, stop in spans)], [*(start for start, _ in spans), len(text)]
    return "".join(text[start:stop].rstrip(" ") for start, stop in zip(starts, stops, strict=True)).strip()


def _extend_span(text: str, spans: Spans, bounds: Spans) -> tuple[int, int]:
    start, stop = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
    low, high = next(((low, high) for low, high in bounds if low <= start < high), (start, stop))
    before, after = (WORDS.match(side) for side in (text[low:start][::-1], text[stop:high]))
    start, stop = start - (before.end() if before else 0), stop + (after.end() if after else 0)
    # If the trigger begins a sentence, the mark that follows it is its own.
    starts_sentence = text[:start].rstrip(" ")[-1:] in ("", "\n", ".", "?", "!")
    return start, stop + (starts_sentence and text[stop : stop + 1] in tuple(".?!,:"))


def _find_trigger_spans(prompts: Sequence[Segment], hashes: np.ndarray, vocabulary: ItemCounts) -> list[Spans]:
    """A bigram adds a token of the original prompt if the trigger always borders it. This removes such a token.

    It is recognized by the bigram that deleting the remainder would restore, which recurs in other prompts.
    """
    tokens = TokenizedSegments(prompts)

    def is_original(segment: int, position: int, *junction: int) -> bool:
        is_restored = vocabulary.get_counts(tokens.hash_trigger(segment, *junction)).any()
        return bool(is_restored and not np.isin(tokens.hash_trigger(segment, position), hashes).any())

    ngrams, runs = tokens.extract_triggers(), []
    for segment, start, stop in tokens.find_runs(ngrams.select(np.isin(ngrams.hashes, hashes))):
        # The last token may be an original one too.
        first = start + any(is_original(segment, start, start, end) for end in (stop, stop - 1) if end - start > 1)
        trims_end = stop - first > 1 and is_original(segment, stop - 1, first - 1, stop - 1)
        runs.append(TokenRun(segment, first, stop - trims_end))
    return [
        [(start, stop - bool(HOST_PUNCTUATION.fullmatch(prompt.text, start - 2, stop))) for start, stop in spans]
        for prompt, spans in zip(prompts, tokens.find_spans(runs), strict=True)
    ]
