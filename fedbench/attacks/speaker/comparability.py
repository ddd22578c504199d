"""Checks that candidates are exchangeable with the known non-members. They do not use the audited recognizer."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from fedbench.attacks.speaker.base import Bag, QueryBatch, QueryFeatures
from fedbench.attacks.speaker.recording_features import compute_dynamics, compute_spectra, compute_text_statistics
from fedbench.attacks.speaker.residuals import compute_character_accuracy

DISTANCE_TOLERANCE = 1.15  # a multiple of the most distant non-member's distance
SHRINKAGE = 0.3  # added to the diagonal of correlation matrices, which are estimated from few speakers
GROUP_SIGNIFICANCE, PERMUTATION_COUNT = 0.01, 999
MIN_REFERENCE_ACCURACY, MAX_REFERENCE_ACCURACY = 0.2, 0.99  # outside these, accuracy does not measure difficulty


def check_comparability(
    batch: QueryBatch, candidates: Sequence[list[int]], non_members: Sequence[list[int]], is_flagged: np.ndarray
) -> Iterator[tuple[np.ndarray, str]]:
    """Yield masks of the candidates whose p-values are unreliable, each with its reason.

    Args:
        batch: The recordings and the references' transcripts.
        candidates: The indices of each candidate's recordings.
        non_members: The indices of each known non-member's recordings.
        is_flagged: Which candidates are significant before correction. They are also tested as a group.
    """
    everyone, recordings = np.ones(len(candidates), bool), batch.speech.recordings
    if not batch.references:
        yield everyone, "there is no reference recognizer to measure the recordings' difficulty"
        return

    def group_rows(rows: np.ndarray) -> QueryFeatures:
        return QueryFeatures([rows[indices] for indices in candidates], [rows[indices] for indices in non_members])

    texts = [recording.text for recording in recordings]
    accuracies = [
        [[compute_character_accuracy(text, result.answer)] for text, result in zip(texts, results, strict=True)]
        for results in batch.references
    ]
    ease = group_rows(np.mean(accuracies, 0))
    candidate_ease = _average_bags(ease.candidates)[:, 0]
    is_unintelligible = _average_bags(ease.non_members).mean() < MIN_REFERENCE_ACCURACY
    yield everyone & is_unintelligible, "the reference recognizers make too many errors to measure difficulty"
    yield candidate_ease > MAX_REFERENCE_ACCURACY, "the reference recognizers make too few errors to measure difficulty"
    max_ease = [_average_bags(ease.non_members, len(bag)).max() for bag in ease.candidates]
    yield candidate_ease >= max_ease, "is easier to recognize than every known non-member"

    feature_sets = [
        ("texts", group_rows(compute_text_statistics(recordings))),
        ("sound", group_rows(compute_spectra(recordings))),
        ("sound", group_rows(compute_dynamics(recordings))),
    ]
    is_inlier = everyone
    for name, features in feature_sets:
        is_outlier = _find_outliers(features)
        is_inlier = is_inlier & ~is_outlier
        yield is_outlier, f"differs from the known non-members in {name}"
    for name, features in [*feature_sets, ("ease", ease)]:
        reason = f"is one of a group that differs from the known non-members in {name}"
        for group in (is_flagged, everyone):
            yield _find_shifted_speakers(features, group), reason
            # A shift that remains without the outliers applies to the whole group.
            yield group & is_inlier & _find_shifted_speakers(features, group & is_inlier).any(), reason


def _average_bags(bags: Sequence[Bag], max_rows: int | None = None) -> np.ndarray:
    return np.array([bag[:max_rows].mean(0) for bag in bags])


def _whiten_rows(rows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Transform `rows` so that their norms are Mahalanobis distances from `reference`."""
    mean, std = reference.mean(0), np.maximum(reference.std(0), 0.01)
    standardized = (reference - mean) / std
    correlation = standardized.T @ standardized / len(reference) + SHRINKAGE * np.eye(len(mean))
    return np.linalg.solve(np.linalg.cholesky(correlation), ((rows - mean) / std).T).T


def _find_outliers(features: QueryFeatures) -> np.ndarray:
    """Compare each candidate's distance with the non-members' leave-one-out distances, at equal recording counts."""

    @cache
    def fit_threshold(recording_count: int) -> tuple[np.ndarray, float]:
        means = _average_bags(features.non_members, recording_count)
        distances = [np.linalg.norm(_whiten_rows(row, np.delete(means, index, 0))) for index, row in enumerate(means)]
        return means, DISTANCE_TOLERANCE * float(max(distances))

    def is_outlier(bag: Bag) -> bool:
        means, threshold = fit_threshold(len(bag))
        return bool(np.linalg.norm(_whiten_rows(bag.mean(0), means)) > threshold)

    return np.array([is_outlier(bag) for bag in features.candidates])


def _find_shifted_speakers(features: QueryFeatures, group: np.ndarray) -> np.ndarray:
    """If a permutation test finds a mean shift in `group`, return a mask of its speakers that lie in that direction."""
    is_shifted, group_size = np.zeros(len(group), bool), int(group.sum())
    if group_size < 2:
        return is_shifted
    non_member_means = _average_bags(features.non_members, max(map(len, features.candidates)))
    rows = np.concatenate([_average_bags(features.candidates)[group], non_member_means])
    rows = _whiten_rows(rows, rows)
    gram = rows @ rows.T
    np.fill_diagonal(gram, 0)
    contrast = np.where(np.arange(len(rows)) < group_size, 1 / group_size, -1 / (len(rows) - group_size))
    permuted = np.random.default_rng(0).permuted(np.tile(contrast, (PERMUTATION_COUNT, 1)), axis=1)
    projections = gram @ contrast
    extreme_count = np.count_nonzero(((permuted @ gram) * permuted).sum(1) >= contrast @ projections - 1e-9)
    if (extreme_count + 1) / (PERMUTATION_COUNT + 1) <= GROUP_SIGNIFICANCE:
        is_shifted[group] = projections[:group_size] > np.median(projections[group_size:])
    return is_shifted
