"""Transcript quality, less the quality that the recording's difficulty predicts."""

import numpy as np
from rapidfuzz.distance import Indel

from fedbench.attacks.speaker.base import Bag, QueryBatch, QueryFeatures
from fedbench.tasks.transcripts import Answer, count_character_errors, count_word_errors

QUALITY_COUNT = 4  # the first feature columns; the rest measure the recording's difficulty
CONFIDENCE_COLUMN = 3  # NaN if the answer has no confidence
EASE_PRIOR_COUNT = 3  # a speaker's estimated ease is shrunk by half at this many recordings
RIDGE_PENALTY = 5.0  # in recordings


def compute_character_accuracy(text: str, answer: Answer) -> float:
    """Return 1 minus the character error rate of `answer` against the true `text`, clipped at 0."""
    return 1 - min(count_character_errors(text, answer.text) / max(len(text), 1), 1)


def _compute_qualities(text: str, answer: Answer) -> tuple[float, ...]:
    """Higher is better. Error rates are capped at 1, so that one very long transcript cannot dominate."""
    return (
        compute_character_accuracy(text, answer),
        Indel.normalized_similarity(text, answer.text),
        1 - min(count_word_errors(text, answer.text) / max(len(text.split()), 1), 1),
        np.nan if answer.confidence is None else answer.confidence,
    )


def compute_features(batch: QueryBatch) -> np.ndarray:
    """Return a row per recording in `batch`: its qualities, the references' mean qualities and loss, and log length."""
    texts = [recording.text for recording in batch.speech.recordings]
    qualities = np.array([_compute_qualities(text, answer) for text, answer in zip(texts, batch.answers, strict=True)])
    references = [
        [(*_compute_qualities(text, result.answer), result.loss) for text, result in zip(texts, results, strict=True)]
        for results in batch.references
    ]
    expected = np.nan_to_num(np.mean(references, 0)) if references else np.zeros((len(texts), QUALITY_COUNT + 1))
    return np.column_stack([qualities, expected, np.log1p([len(text) for text in texts])])


def compute_residuals(features: QueryFeatures, *, credits_difficulty: bool = True) -> QueryFeatures:
    """Return the standardized residuals of a ridge regression of quality on difficulty, fitted to the non-members.

    Non-members get leave-one-speaker-out residuals, which are comparable with the candidates'. A missing confidence
    has a residual of zero.

    Args:
        features: Bags of the rows that `compute_features` returns.
        credits_difficulty: If false, a candidate's mean prediction is at least the non-members' average.
    """
    observed = np.ma.masked_invalid(np.concatenate(features.non_members))
    mean, std = observed.mean(0).filled(0), np.maximum(observed.std(0).filled(0), 1e-3)
    is_usable = observed.count(0)[:QUALITY_COUNT] >= len(observed) / 2

    def build_regression_data(bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        standardized = np.nan_to_num((bag - mean) / std)
        # One recording measures a speaker's ease with noise, which would attenuate the regression's slope.
        ease = standardized[:, QUALITY_COUNT : QUALITY_COUNT + 2].mean(1).sum() / (len(bag) + EASE_PRIOR_COUNT)
        inputs = np.column_stack([standardized[:, QUALITY_COUNT:], np.full((len(bag), 2), (ease, 1))])
        return inputs, standardized[:, :QUALITY_COUNT]

    samples = [build_regression_data(bag) for bag in features.non_members]
    grams, moments = np.array([x.T @ x for x, _ in samples]), np.array([x.T @ y for x, y in samples])
    gram = grams.sum(0) + np.diag([RIDGE_PENALTY] * (grams.shape[1] - 1) + [1e-6])
    coefficients = np.linalg.solve(gram, moments.sum(0))
    leave_one_out = np.linalg.solve(gram - grams, moments.sum(0) - moments)
    non_member_residuals = [y - x @ weights for (x, y), weights in zip(samples, leave_one_out, strict=True)]
    scale = is_usable / np.maximum(np.concatenate(non_member_residuals).std(0), 0.1)

    def standardize(residuals: np.ndarray, bag: Bag) -> Bag:
        return residuals * scale * ~np.isnan(bag[:, :QUALITY_COUNT])

    def compute_candidate_residuals(bag: Bag) -> Bag:
        x, y = build_regression_data(bag)
        predicted = x @ coefficients
        if not credits_difficulty:
            predicted -= np.minimum(predicted.mean(0), 0)
        return standardize(y - predicted, bag)

    return QueryFeatures(
        list(map(compute_candidate_residuals, features.candidates)),
        list(map(standardize, non_member_residuals, features.non_members, strict=True)),
    )
