import numpy as np
import pytest

from fedbench._internal.random_streams import Streams
from fedbench.attacks.speaker.base import LabeledFeatures, QueryFeatures
from fedbench.attacks.speaker.calibrated import CalibratedAuditor
from fedbench.attacks.speaker.p_values import compute_p_values
from fedbench.attacks.speaker.published import _compare_texts
from fedbench.attacks.speaker.residuals import CONFIDENCE_COLUMN, QUALITY_COUNT, compute_residuals
from fedbench.evaluation.membership_metrics import estimate_auc


def sample_bags(rng, count, recordings, *, ease=0.0, advantage=0.0):
    """Return `count` bags. Target and references share `ease` and its noise, and only the target has `advantage`."""
    bags = []
    for _ in range(count):
        shared = ease + rng.normal() + rng.normal(size=(recordings, 1))
        rows = shared + 0.7 * rng.normal(size=(recordings, 2 * QUALITY_COUNT + 2))
        rows[:, :QUALITY_COUNT] += advantage + 0.2 * rng.normal()
        bags.append(rows)
    return bags


@pytest.mark.parametrize("recordings", [1, 8, 40])
def test_p_values_are_calibrated_under_the_null(recordings):
    rng = np.random.default_rng(recordings)

    def sample_skewed(count, size):
        return [np.exp(0.5 * rng.normal() + rng.normal(size=size)) for _ in range(count)]

    p_values = np.concatenate(
        [compute_p_values(sample_skewed(20, recordings), sample_skewed(15, 10)) for _ in range(150)]
    )
    assert 0.035 < (p_values < 0.05).mean() < 0.065
    assert (p_values < 0.005).mean() < 0.012


def test_identical_scores_give_a_p_value_of_one_half():
    assert compute_p_values([np.ones(3), np.ones(1)], [np.ones(1), np.ones(1)]) == pytest.approx([0.5, 0.5])


def test_non_member_residuals_are_leave_one_out():
    non_members = sample_bags(np.random.default_rng(0), 30, 6)
    leave_one_out = compute_residuals(QueryFeatures([], non_members)).non_members[0]
    held_out = compute_residuals(QueryFeatures(non_members[:1], non_members[1:])).candidates[0]
    np.testing.assert_allclose(leave_one_out, held_out, atol=0.08)


def test_easy_non_members_are_not_flagged():
    rng = np.random.default_rng(1)

    def compute_flagged_rate(**offsets):
        audits = [QueryFeatures(sample_bags(rng, 20, 8, **offsets), sample_bags(rng, 30, 12)) for _ in range(50)]
        return np.mean([CalibratedAuditor().score_candidates(features).p_values < 0.05 for features in audits])

    assert compute_flagged_rate(ease=1.5) < 0.1
    assert compute_flagged_rate(ease=-1.0, advantage=1.5) > 0.9


def test_one_missing_confidence_does_not_discard_the_others():
    rng = np.random.default_rng(0)
    non_members, candidate = sample_bags(rng, 20, 8), sample_bags(rng, 1, 8)
    expected = compute_residuals(QueryFeatures(candidate, non_members)).candidates[0]
    non_members[0][0, CONFIDENCE_COLUMN] = np.nan
    np.testing.assert_allclose(
        compute_residuals(QueryFeatures(candidate, non_members)).candidates[0], expected, atol=0.15
    )


def test_training_learns_the_threshold_and_the_informative_feature():
    rng = np.random.default_rng(2)

    def sample_dataset():
        bags = sample_bags(rng, 300, 4)
        for bag in bags[150:]:
            bag[:, 2] += 1.5
        return LabeledFeatures(QueryFeatures(bags, sample_bags(rng, 30, 10)), np.arange(300) >= 150)

    auditor, test_set = CalibratedAuditor(), sample_dataset()
    before = estimate_auc(auditor.score_candidates(test_set.features).scores, test_set.is_member).value
    losses = auditor.fit([sample_dataset()], 4, Streams(0))
    scores = auditor.score_candidates(test_set.features).scores
    assert losses[-1] < 0.7 * losses[0]
    assert estimate_auc(scores, test_set.is_member).value > before + 0.05
    assert ((scores > 0) == test_set.is_member).mean() > 0.85


def test_text_features_of_the_2021_auditor():
    assert _compare_texts("ab", "ab") == pytest.approx((1, 0, 0))
    assert _compare_texts("ab", "ac") == pytest.approx((0.5, ord("b") / 2, ord("c") / 2))
    assert _compare_texts("a", "") == (0, ord("a"), 0)
    assert _compare_texts("", "") == (0, 0, 0)
    assert _compare_texts("a", "a b") == pytest.approx((1, 0, (ord(" ") + ord("b")) / 3))
