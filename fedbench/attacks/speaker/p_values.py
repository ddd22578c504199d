"""P-values for the null hypothesis that a speaker is a non-member."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtr

TAIL_FRACTION = 0.15  # of the non-members' scores, to which the exponential tail is fitted
MIN_TAIL_SCALE = 0.5  # in standard deviations, as for a normal distribution
MAX_TAIL_EXPONENT = 10  # bounds the influence of one recording


def compute_p_values(candidates: Sequence[np.ndarray], non_members: Sequence[np.ndarray]) -> np.ndarray:
    """Return a one-sided p-value for each candidate.

    A recording's score becomes a normal score through its rank among the non-members'. A speaker's recordings are
    correlated, so their mean is tested with a prediction interval that covers between- and within-speaker variance.

    Args:
        candidates: The recordings' scores, for each candidate.
        non_members: The recordings' scores, for each of two or more known non-members.
    """
    null = np.sort(np.concatenate(non_members))
    tail = null[int((1 - TAIL_FRACTION) * len(null)) :]
    tail_scale = max(tail.mean() - tail[0], MIN_TAIL_SCALE * null.std()) or np.inf

    def compute_normal_scores(scores: np.ndarray) -> np.ndarray:
        rank = (np.searchsorted(null, scores, "left") + np.searchsorted(null, scores, "right")) / 2
        # Ranks saturate above the largest null score, so an exponential tail, heavier than a normal one, continues.
        exponent = np.clip((scores - null[-1]) / tail_scale, 0, MAX_TAIL_EXPONENT)
        return -ndtri((len(null) + 0.5 - rank) / (len(null) + 1) * np.exp(-exponent))

    null_scores = [compute_normal_scores(scores) for scores in non_members]
    null_means = np.array([scores.mean() for scores in null_scores])
    speaker_count, within_dof = len(non_members), max(len(null) - len(non_members), 1)
    within_variance = sum(scores.var() * len(scores) for scores in null_scores) / within_dof
    counts = np.array([len(scores) for scores in candidates])
    between_term = null_means.var(ddof=1) * (1 + 1 / speaker_count)
    within_term = within_variance * (1 / counts - np.mean([1 / len(scores) for scores in null_scores]))
    variance = np.maximum(between_term + within_term, 1 / counts)  # at least that of independent recordings
    # Satterthwaite's approximation of the degrees of freedom.
    denominator = between_term**2 / (speaker_count - 1) + within_term**2 / within_dof
    dof = np.clip(variance**2 / np.maximum(denominator, 1e-12), 1, len(null) - 1)
    excess = np.array([compute_normal_scores(scores).mean() for scores in candidates]) - null_means.mean()
    return stdtr(dof, -excess / np.sqrt(variance))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Adjust `p_values` by Holm's method, which controls the family-wise error rate."""
    order, corrected = p_values.argsort(), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)
