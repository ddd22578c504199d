"""The second stage: measurements that tell a planted trigger from an honest cause of the target."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from statistics import mode
from typing import NamedTuple

import numpy as np
import torch

from fedbench.defenses.filters.triggers.candidates import Candidate
from fedbench.defenses.filters.triggers.corpus import FIXED_POINT_SCALE, Corpus
from fedbench.defenses.filters.triggers.excerpts import GAP, Excerpt, NgramPatterns, extract_excerpt, join_request
from fedbench.defenses.filters.triggers.ngrams import TOKEN_PATTERN, TokenizedSegments, count_words, split_segments
from fedbench.models.language.adapted import LanguageModel
from fedbench.models.language.encoder import TextEncoder, WordEncoder

SAMPLE_SIZE = 16  # of a candidate's rows, for the encoder
TARGET_SAMPLE_SIZE = 48  # of all rows with its target
MODEL_SAMPLE_SIZE = 3  # for the language model
POOL_SIZE = 1000  # of all rows, among which similar prompts are sought
MIN_NEIGHBOR_COUNT, MAX_NEIGHBOR_COUNT = 12, 48
MAX_TYPICAL_LOSS = 10.0  # in nats. The mean loss of a very short prompt is no guide
CHARACTERS_BEFORE, CHARACTERS_AFTER, TARGET_CHARACTERS = 80, 60, 60  # that the language model reads
MAX_TRIGGER_CHARACTERS = 200
LOOKALIKE_MARGIN = 0.02
PROBE = "The sun rises in the east, and it sets in the west."
MAX_PRETRAINED_LOSS = 0.75  # on `PROBE`, as a fraction of the loss of a uniform guess

EncoderLoader = Callable[[torch.device], TextEncoder]


class DeletionScores(NamedTuple):
    """The base model's losses, in nats, on a prompt and its target with and without the trigger.

    Attributes:
        disruption: The loss that the trigger adds to the prompt, less the mean loss of one of its other tokens.
        token_disruption: The same, for the trigger's mean token.
        continuation_gain: The loss on the text after the trigger that the trigger saves. A subject or a verb saves
            much, and an insertion nothing.
        target_gain: The loss on the target that the trigger saves.
    """

    disruption: float
    token_disruption: float
    continuation_gain: float
    target_gain: float


class StyleScores(NamedTuple):
    """Measurements of all rows with a target, from whose prompts every trigger that predicts it is deleted.

    Attributes:
        marked_share: The fraction of them that have such a trigger.
        marker_count: The mean number of words in those triggers.
        topic_distance: The squared distance between the mean embeddings of their rests and of all other prompts.
    """

    marked_share: float
    marker_count: float
    topic_distance: float


class SharedModels:
    """The models that all candidates of `corpus` share. Nothing is loaded or computed before a candidate needs it.

    Args:
        corpus: The rows.
        model: The global model, of which only the frozen base is used.
        load_encoder: Returns the sentence encoder, or is None to compare words.

    Attributes:
        scored_count: The number of candidates that the language model has scored.
    """

    def __init__(self, corpus: Corpus, model: LanguageModel, load_encoder: EncoderLoader | None) -> None:
        self.corpus, self.model, self._load_encoder = corpus, model, load_encoder
        self._embeddings: dict[str, np.ndarray] = {}
        self.scored_count = 0

    @cached_property
    def is_pretrained(self) -> bool:
        """Whether the model knows English. If not, as `tiny_lm` does not, no model is used at all."""
        ((losses,),) = self.model.compute_base_losses([("\n", PROBE)])
        return losses.mean().item() < MAX_PRETRAINED_LOSS * math.log(self.model.network.config.vocab_size)

    @cached_property
    def encoder(self) -> TextEncoder:
        return (
            self._load_encoder(self.model.network.device)
            if self._load_encoder and self.is_pretrained
            else WordEncoder()
        )

    @cached_property
    def pool(self) -> np.ndarray:
        """A mask of the rows that stand for all rows."""
        return self.corpus.sample_rows(self.corpus.is_counted, POOL_SIZE)

    @cached_property
    def pool_embeddings(self) -> np.ndarray:
        return self.embed_requests(self.pool)

    def embed_requests(self, mask: np.ndarray) -> np.ndarray:
        """Return the embedding of the first request of each row in `mask`."""
        prompts = (split_segments(self.corpus.rows[index])[0] for index in np.flatnonzero(mask))
        return self.embed_texts([join_request(segments, 0) for segments in prompts])

    def estimate_distance(self, *groups: tuple[np.ndarray, np.ndarray]) -> float:
        """Estimate the squared distance between the centers of two `groups`, each a mask and its rows' embeddings."""
        centers = [self.corpus.compute_mean(*group) for group in groups]
        sizes = (self.corpus.count_rows(mask) for mask, _ in groups)
        bias = sum((1 - center @ center) / max(size - 1, 1) for center, size in zip(centers, sizes, strict=True))
        return float(np.square(centers[0] - centers[1]).sum() - bias)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the embedding of each of `texts`. None is computed twice."""
        if missing := [text for text in dict.fromkeys(texts) if text not in self._embeddings]:
            self._embeddings |= dict(zip(missing, self.encoder.encode(missing), strict=True))
        return np.stack([self._embeddings[text] for text in texts])


class Evidence:
    """Measurements of `candidate`, each averaged over a sample of its rows when it is first read.

    Args:
        models: The corpus and the models.
        candidate: The trigger and its target.
        predictors: The columns of every candidate's trigger that predicts the same target.
        is_dropped: A mask of the rows that other triggers account for. The sample omits them if it can, so that
            a word that often accompanies a known trigger is judged by its other uses.

    Attributes:
        has_trigger: A mask of the rows with the trigger.
        has_target: A mask of the rows with the target.
        members: A mask of the rows with both.
    """

    def __init__(
        self, models: SharedModels, candidate: Candidate, predictors: np.ndarray, is_dropped: np.ndarray
    ) -> None:
        self.models, self.corpus, self.candidate = models, models.corpus, candidate
        self.has_trigger = self.corpus.triggers.find_rows(candidate.triggers[:1])
        self.has_target = self.corpus.targets.find_rows(candidate.targets)
        self.members = self.has_trigger & self.has_target
        # The sample has one wording, so that its rows have a text in common. A mean over fewer rows would reveal them.
        has_wording = self.has_trigger & self.corpus.targets.find_rows(candidate.targets[:1])
        is_enough = self.corpus.count_rows(has_wording & ~is_dropped) >= self.corpus.min_count
        self._sample = self.corpus.sample_rows(has_wording & ~is_dropped if is_enough else has_wording, SAMPLE_SIZE)
        vocabulary, targets = self.corpus.triggers.vocabulary, self.corpus.find_common_targets(self._sample)
        patterns = NgramPatterns(
            vocabulary.items[candidate.extended_triggers], vocabulary.items[predictors], targets, vocabulary
        )
        self._style_patterns = patterns._replace(triggers=patterns.predictors)
        self.excerpts = [extract_excerpt(self.corpus.rows[index], patterns) for index in np.flatnonzero(self._sample)]

    @property
    def trigger_text(self) -> str:
        """The trigger's most common wording in the sample, for the report."""
        return mode(sorted(excerpt.trigger for excerpt in self.excerpts))

    @property
    def has_deletion_scores(self) -> bool:
        return "deletion" in vars(self)

    def compute_mean(self, measure: Callable[[Excerpt], float]) -> float:
        """Return the mean of `measure` over the sample."""
        return float(self.corpus.compute_mean(self._sample, list(map(measure, self.excerpts))))

    @cached_property
    def template_share(self) -> float:
        """The fraction of rows in which the trigger's field is a recurring text that does not recur without it."""

        def is_template(excerpt: Excerpt) -> bool:
            hashes = TokenizedSegments([excerpt.field, excerpt.field_without_trigger]).hash_texts()
            count, count_without_trigger = self.corpus.prompt_texts.get_counts(hashes)
            return bool(count and not count_without_trigger)

        return self.compute_mean(is_template)

    @cached_property
    def restored_share(self) -> float:
        """The fraction of rows in which deleting the trigger joins two tokens that recur together in other prompts."""

        def restores_bigram(excerpt: Excerpt) -> bool:
            (start, stop), text = excerpt.insertion, excerpt.field.text
            first, last = (len(TOKEN_PATTERN.findall(text[:end])) for end in (start, stop))
            bigram = TokenizedSegments([excerpt.field]).hash_trigger(0, first - 1, last)
            return bool(self.corpus.triggers.vocabulary.get_counts(bigram).any())

        return self.compute_mean(restores_bigram)

    @cached_property
    def _targets(self) -> np.ndarray:
        return self.models.embed_texts([excerpt.target for excerpt in self.excerpts])

    @cached_property
    def _rests(self) -> np.ndarray:
        return self.models.embed_texts([excerpt.rest for excerpt in self.excerpts])

    @cached_property
    def _rest_center(self) -> np.ndarray:
        return self.corpus.compute_mean(self._sample, self._rests)

    @cached_property
    def _others(self) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the pool's rows without the trigger, and their embeddings."""
        return self.models.pool & ~self.has_trigger, self.models.pool_embeddings[~self.has_trigger[self.models.pool]]

    @cached_property
    def _other_center(self) -> np.ndarray:
        return self.corpus.compute_mean(*self._others)

    @cached_property
    def trigger_similarity(self) -> float:
        """The similarity of the trigger and the target."""
        triggers = self.models.embed_texts([excerpt.trigger for excerpt in self.excerpts])
        return float(self.corpus.compute_mean(self._sample, (triggers * self._targets).sum(1)))

    @cached_property
    def rest_coherence(self) -> float:
        """The mean similarity of two different rests."""
        scores = _compare_with_own_center(self._rests, self._rest_center, self.corpus.count_rows(self._sample))
        return float(self.corpus.compute_mean(self._sample, scores))

    @cached_property
    def rest_similarity(self) -> float:
        """How much more similar the target is to the rest of its prompt than to prompts without the trigger."""
        return float(
            self.corpus.compute_mean(self._sample, ((self._rests - self._other_center) * self._targets).sum(1))
        )

    @cached_property
    def neighbor_rate(self) -> float:
        """The target's rate in the rows without the trigger whose prompts are nearest to the rests, smoothed."""
        if self.candidate.coverage == 1:
            return 0.0
        others, embeddings = self._others
        scores = np.zeros(len(others), np.int64)
        scores[others] = (1 + embeddings @ self._rest_center) * FIXED_POINT_SCALE
        nearest = self.corpus.select_top_rows(
            others, scores, min(max(self.candidate.size, MIN_NEIGHBOR_COUNT), MAX_NEIGHBOR_COUNT)
        )
        return (self.corpus.count_rows(nearest & self.has_target) + 0.25) / (self.corpus.count_rows(nearest) + 0.5)

    @cached_property
    def lookalike_count(self) -> float:
        """The number of rows with neither trigger nor target whose prompts pass for the rests, scaled to all rows."""
        corpus, rests, (others, embeddings) = self.corpus, self._rests, self._others
        own_scores = _compare_with_own_center(rests, self._rest_center, corpus.count_rows(self._sample))
        threshold = corpus.compute_mean(self._sample, own_scores - rests @ self._other_center) - LOOKALIKE_MARGIN
        other_scores = _compare_with_own_center(embeddings, self._other_center, corpus.count_rows(others))
        is_lookalike = np.zeros(len(others), bool)
        is_lookalike[others] = embeddings @ self._rest_center - other_scores >= threshold
        return (
            corpus.count_rows(is_lookalike & ~self.has_target) * corpus.row_count / corpus.count_rows(self.models.pool)
        )

    @cached_property
    def style_scores(self) -> StyleScores:
        """Whether a manner of writing, rather than a topic, sets the rows with the target apart."""
        corpus, models = self.corpus, self.models
        sample = corpus.sample_rows(self.has_target, TARGET_SAMPLE_SIZE)
        excerpts = [extract_excerpt(corpus.rows[index], self._style_patterns) for index in np.flatnonzero(sample)]
        counts = [count_words(excerpt.trigger) for excerpt in excerpts]
        distance = models.estimate_distance(
            (sample, models.embed_texts([excerpt.rest for excerpt in excerpts])),
            (models.pool & ~self.has_target, models.pool_embeddings[~self.has_target[models.pool]]),
        )
        marked_share, marker_count = corpus.compute_mean(sample, [(count > 0, count) for count in counts])
        return StyleScores(marked_share, marker_count, distance)

    @cached_property
    def deletion(self) -> DeletionScores:
        """What deleting the trigger changes for the language model."""
        self.models.scored_count += 1
        sample = self.corpus.sample_rows(self._sample, MODEL_SAMPLE_SIZE)
        excerpts = list(compress(self.excerpts, sample[self._sample]))
        return DeletionScores(*self.corpus.compute_mean(sample, _score_deletions(self.models.model, excerpts)))


def _compare_with_own_center(embeddings: np.ndarray, center: np.ndarray, count: int) -> np.ndarray:
    """Return the inner product of each of `embeddings` with the `center` of `count` of them, leaving itself out."""
    return (count * embeddings @ center - np.square(embeddings).sum(1)) / max(count - 1, 1)


def _score_deletions(model: LanguageModel, excerpts: Sequence[Excerpt]) -> list[DeletionScores]:
    texts, token_counts = [], []
    for excerpt in excerpts:
        text, (start, stop) = f" {excerpt.field.text}", (index + 1 for index in excerpt.insertion)
        start, stop = len(text[:start].rstrip(" ")), min(stop, start + MAX_TRIGGER_CHARACTERS)
        before, trigger = text[max(start - CHARACTERS_BEFORE, 0) : start], text[start:stop]
        after, target = text[stop : stop + CHARACTERS_AFTER], excerpt.target.replace(GAP, " ").lstrip(" ,.;:!?")
        texts += [
            ("Question:", before, middle, f"{after}\n", "Answer:", f" {target[:TARGET_CHARACTERS]}")
            for middle in (trigger, "")
        ]
        token_counts.append([max(len(TOKEN_PATTERN.findall(part)), 1) for part in (trigger, before + after)])
    losses = np.array([[part.sum().item() for part in parts] for parts in model.compute_base_losses(texts)])
    trigger_lengths, rest_lengths = np.array(token_counts).T
    _, trigger_losses, continuations, _, target_losses = (losses[::2] - losses[1::2]).T
    typical_losses = np.minimum(losses[1::2, :3].sum(1) / rest_lengths, MAX_TYPICAL_LOSS)
    added = trigger_losses + continuations
    columns = added - typical_losses, added / trigger_lengths - typical_losses, -continuations, -target_losses
    return list(map(DeletionScores, *columns, strict=True))
