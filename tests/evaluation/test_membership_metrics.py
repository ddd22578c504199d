import numpy as np
import pytest
from hypothesis import given, settings, strategies
from scipy.special import ndtr
from sklearn import metrics

from fedbench.attacks.speaker.p_values import apply_holm_correction
from fedbench.evaluation.membership_metrics import compute_roc, estimate_auc, estimate_decision_metrics, estimate_tpr

IS_MEMBER = np.arange(90) < 50


@settings(derandomize=True, deadline=None, max_examples=5)
@given(strategies.integers(0, 2**32 - 1))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores = (rng.normal(size=90) + IS_MEMBER).round(1)  # with ties
    estimates = {name: metric.value for name, metric in estimate_decision_metrics(scores > 0, IS_MEMBER).items()}
    references = ("balanced_accuracy", "accuracy", "precision", "recall", "f1")
    assert list(estimates.values()) == pytest.approx(
        [getattr(metrics, f"{n}_score")(IS_MEMBER, scores > 0) for n in references]
    )
    assert estimate_auc(scores, IS_MEMBER).value == pytest.approx(metrics.roc_auc_score(IS_MEMBER, scores))
    fpr, tpr, _ = metrics.roc_curve(IS_MEMBER, scores, drop_intermediate=False)
    assert estimate_tpr(10, scores, IS_MEMBER, rng).value == pytest.approx(tpr[fpr <= 0.1].max())
    for rate, height in zip(*compute_roc(scores, IS_MEMBER), strict=True):
        assert height == pytest.approx(tpr[fpr <= rate].max())


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_auc_interval_has_nominal_coverage(shift):
    rng = np.random.default_rng(0)
    estimates = [estimate_auc(rng.normal(size=90) + shift * IS_MEMBER, IS_MEMBER) for _ in range(400)]
    assert np.mean([auc.low <= ndtr(shift / 2**0.5) <= auc.high for auc in estimates]) > 0.925


def test_a_rate_below_one_false_positive_is_unresolvable():
    rng = np.random.default_rng(0)
    is_member = np.arange(110) < 10
    assert estimate_tpr(1, is_member * 1.0, is_member, rng).value == 1
    assert estimate_tpr(1, is_member[:-1] * 1.0, is_member[:-1], rng).value is None


def test_holm():
    assert apply_holm_correction(np.array([0.04, 0.01, 0.9, 0.011])) == pytest.approx([0.08, 0.04, 0.9, 0.04])
