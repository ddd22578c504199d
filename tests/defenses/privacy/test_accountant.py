import math

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedbench.defenses.privacy.accountant import ADD_OR_REMOVE_ONE, REPLACE_ONE, GaussianEvent, PrivacyAccountant

DELTA = 1e-5


def compute_epsilon(*events, adjacency=ADD_OR_REMOVE_ONE):
    accountant = PrivacyAccountant(DELTA, "the server", adjacency=adjacency)
    for event in events:
        accountant.record_event(event)
    return accountant.compute_epsilon()


def compute_exact_epsilon(noise_multiplier, count):
    """Solve the privacy curve of `count` composed Gaussian mechanisms."""
    mu = count**0.5 / noise_multiplier
    return brentq(lambda e: norm.cdf(mu / 2 - e / mu) - norm.cdf(-mu / 2 - e / mu) * math.exp(e) - DELTA, 0, 500)


def test_subsampled_epsilon_matches_reference_value():
    assert compute_epsilon(GaussianEvent(1.1, 1000, 0.01)) == pytest.approx(1.71177, abs=1e-4)


@pytest.mark.parametrize(("noise_multiplier", "count"), [(0.5, 1), (1.0, 20), (100.0, 2)])
def test_epsilon_is_a_tight_upper_bound_on_the_exact_value(noise_multiplier, count):
    ratio = compute_epsilon(GaussianEvent(noise_multiplier, count)) / compute_exact_epsilon(noise_multiplier, count)
    assert 1 <= ratio < 1.2


def test_epsilon_is_zero_without_releases():
    assert compute_epsilon(GaussianEvent(1.0, 0)) == 0


def test_events_with_different_noise_compose():
    composed = compute_epsilon(GaussianEvent(2.0, 4), GaussianEvent(1.0, 1))
    assert composed == pytest.approx(compute_epsilon(GaussianEvent(1.0, 2)))


def test_replacement_doubles_the_sensitivity_and_rejects_subsampling():
    assert compute_epsilon(GaussianEvent(2.0, 3), adjacency=REPLACE_ONE) == compute_epsilon(GaussianEvent(1.0, 3))
    with pytest.raises(ValueError, match=r"sample_rate=0\.5"):
        compute_epsilon(GaussianEvent(2.0, 3, 0.5), adjacency=REPLACE_ONE)
