from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies

from fedbench.evaluation.image_matching import match_images
from fedbench.evaluation.membership_metrics import estimate_auc, estimate_decision_metrics, estimate_tpr
from fedbench.evaluation.metric import (
    estimate_f1,
    estimate_mean,
    estimate_median,
    estimate_rate_difference,
    estimate_rate_from_values,
    estimate_ratio,
)

PROPERTY = settings(derandomize=True, deadline=None, max_examples=10)
GENERATORS = strategies.integers(0, 2**32 - 1).map(np.random.default_rng)


def sample_scores(rng):
    """Return scores with ties, and a membership mask."""
    is_member = rng.permutation(np.repeat([True, False], rng.integers(10, 40, 2)))
    return (rng.normal(size=len(is_member)) + rng.uniform(-3, 3) * is_member).round(1), is_member


@PROPERTY
@given(rng=GENERATORS)
def test_rate_intervals_contain_the_value_and_lie_in_the_unit_interval(rng):
    scores, is_member = sample_scores(rng)
    is_predicted = scores >= np.sort(scores)[-2 - rng.integers(len(scores) - 1)]
    metrics = [
        *(
            estimate_rate_from_values(values.tolist())
            for values in (is_predicted, np.zeros(5), np.ones(5), rng.random(7))
        ),
        estimate_f1(is_predicted.tolist(), is_member.tolist()),
        estimate_auc(scores, is_member),
        estimate_tpr(10, scores, is_member, rng),
        *estimate_decision_metrics(is_predicted, is_member).values(),
    ]
    for metric in metrics:
        assert 0 <= metric.low <= metric.value <= metric.high <= 1
        assert metric.low < metric.high


@pytest.mark.parametrize("estimate", [estimate_mean, estimate_median])
@PROPERTY
@given(rng=GENERATORS)
def test_estimates_are_permutation_invariant_and_affine_equivariant(estimate, rng):
    values = rng.exponential(size=rng.integers(6, 50))
    original, transformed = estimate(values.tolist()), estimate((1 - 3 * rng.permutation(values)).tolist())
    assert original.low <= original.value <= original.high
    assert (transformed.value, transformed.high, transformed.low) == pytest.approx(
        [1 - 3 * part for part in astuple(original)[:3]]
    )


@pytest.mark.parametrize("estimate", [estimate_mean, estimate_rate_from_values])
@PROPERTY
@given(rng=GENERATORS)
def test_intervals_narrow_with_more_samples_and_need_two(estimate, rng):
    values = rng.random(rng.integers(2, 20)).tolist()
    one, few, many = estimate(values[:1]), estimate(values), estimate(values * 4)
    assert (one.low, one.high, one.n) == (None, None, 1)
    assert few.low < many.low < many.high < few.high


@PROPERTY
@given(rng=GENERATORS)
def test_difference_is_antisymmetric_and_ratio_is_scale_invariant(rng):
    first, second = rng.random((2, 12))
    rates = estimate_rate_from_values(first.tolist()), estimate_rate_from_values(second.tolist())
    forward, backward = estimate_rate_difference(*rates), estimate_rate_difference(*reversed(rates))
    assert (forward.value, forward.low, forward.high) == pytest.approx((-backward.value, -backward.high, -backward.low))
    scaled = estimate_ratio((7 * first).tolist(), (7 * second).tolist())
    assert astuple(scaled) == pytest.approx(astuple(estimate_ratio(first.tolist(), second.tolist())))


@PROPERTY
@given(rng=GENERATORS)
def test_auc_depends_only_on_ranks_and_is_complemented_by_negation(rng):
    scores, is_member = sample_scores(rng)
    assert estimate_auc(np.exp(scores), is_member) == estimate_auc(scores, is_member)
    assert estimate_auc(-scores, is_member).value == pytest.approx(1 - estimate_auc(scores, is_member).value)


@PROPERTY
@given(rng=GENERATORS)
def test_psnr_is_permutation_invariant_and_decreases_with_error(rng):
    torch.manual_seed(rng.integers(2**32))
    images = torch.rand(int(rng.integers(1, 9)), 3, 5, 4)
    error, order = 0.001 * torch.randn_like(images), torch.randperm(len(images))
    near, far = (match_images(images, (images + scale * error)[order]).compute_psnr() for scale in (1, 10))
    torch.testing.assert_close(near - far, torch.full_like(near, 20), rtol=0, atol=0.01)
