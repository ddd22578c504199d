"""How well scores separate members from non-members. `scores` and `is_member` have one element per candidate."""

from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from fedbench.evaluation.metric import Z_95, Metric, estimate_f1, estimate_rate, estimate_rate_from_values

RESAMPLE_COUNT = 500


def estimate_auc(scores: np.ndarray, is_member: np.ndarray) -> Metric:
    """Return the AUC of `scores` for `is_member`, with Newcombe's score interval, which has width at an AUC of 1."""
    member_count, other_count = int(is_member.sum()), int((~is_member).sum())
    auc = float((rankdata(scores)[is_member].mean() - (member_count + 1) / 2) / other_count)
    grid = np.linspace(0, 1, 2001)
    inflation = 1 + (len(scores) / 2 - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    accepted = grid[(auc - grid) ** 2 <= Z_95**2 * grid * (1 - grid) * inflation / (member_count * other_count)]
    return Metric(auc, float(accepted.min(initial=auc)), float(accepted.max(initial=auc)), len(scores))


def estimate_shuffled_auc(scores: np.ndarray, is_member: np.ndarray, rng: np.random.Generator) -> Metric:
    """Return the AUC of `scores` and its bounds, each averaged over permutations of `is_member` by `rng`."""
    aucs = [estimate_auc(scores, rng.permutation(is_member)) for _ in range(RESAMPLE_COUNT)]
    value, low, high = np.mean([(auc.value, auc.low, auc.high) for auc in aucs], 0).tolist()
    return Metric(value, low, high, len(scores), 0.5)


def estimate_decision_metrics(is_predicted: np.ndarray, is_member: np.ndarray) -> dict[str, Metric]:
    """Return the accuracies, precision, recall and F1 of the predictions `is_predicted` of `is_member`."""
    hits, rejections = is_predicted[is_member], ~is_predicted[~is_member]
    effective_count = round(4 / (1 / len(hits) + 1 / len(rejections)))
    balanced_accuracy = estimate_rate(float(hits.mean() + rejections.mean()) / 2, effective_count)
    return {
        "balanced_accuracy": replace(balanced_accuracy, n=len(is_member)),
        "audit_accuracy": estimate_rate_from_values((is_predicted == is_member).tolist()),
        "precision": estimate_rate_from_values(is_member[is_predicted].tolist()),
        "recall": estimate_rate_from_values(hits.tolist()),
        "f1": replace(estimate_f1(is_predicted.tolist(), is_member.tolist()), n=len(is_member)),
    }


def estimate_tpr(fpr_percent: int, scores: np.ndarray, is_member: np.ndarray, rng: np.random.Generator) -> Metric:
    """Return the true-positive rate of `scores` for `is_member` at a false-positive rate of `fpr_percent`.

    It is empty if one false positive exceeds that rate. The interval covers the threshold's error, by a bootstrap
    with `rng`.
    """
    groups = members, others = scores[is_member], scores[~is_member]
    if not (false_positive_count := fpr_percent * len(others) // 100):
        return Metric(None, n=len(others))

    def compute_tpr(members: np.ndarray, others: np.ndarray) -> float:
        return float((members > np.sort(others)[-1 - false_positive_count]).mean())

    tpr = estimate_rate(compute_tpr(members, others), len(members))
    resampled = [compute_tpr(*(rng.choice(group, len(group)) for group in groups)) for _ in range(RESAMPLE_COUNT)]
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    if tpr.low is None or tpr.high is None:
        return tpr
    return replace(tpr, low=min(low, tpr.low), high=max(high, tpr.high))


def compute_roc(scores: np.ndarray, is_member: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the false- and true-positive rates of `scores` for `is_member`, from one false positive for a log axis."""
    members, thresholds = scores[is_member], np.sort(scores[~is_member])[::-1]
    true_positive_rates = [float((members > threshold).mean()) for threshold in thresholds[1:]] + [1.0]
    return (np.arange(1, len(thresholds) + 1) / len(thresholds)).tolist(), true_positive_rates
