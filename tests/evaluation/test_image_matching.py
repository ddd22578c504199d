from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies

from fedbench.evaluation.image_matching import ImagePairs, compute_batch_p_value, compute_psnr_advantage, match_images
from fedbench.evaluation.metric import estimate_median


@settings(derandomize=True, deadline=None, max_examples=10)
@given(strategies.integers(0, 2**32 - 1))
def test_matching_maximizes_psnr_over_all_permutations(seed):
    originals, reconstructions = torch.rand(2, 4, 1, 3, 3, generator=torch.Generator().manual_seed(seed))
    best = max(
        ImagePairs(originals, reconstructions[list(order)]).compute_psnr().mean() for order in permutations(range(4))
    )
    assert match_images(originals, reconstructions).compute_psnr().mean() == pytest.approx(best)


def test_a_flat_image_has_no_advantage_over_a_mismatched_control():
    bright = 0.7 + 0.2 * torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    assert compute_psnr_advantage(bright, torch.full_like(bright, 0.8), torch.zeros_like(bright)) == pytest.approx(
        0, abs=1e-3
    )


def test_p_value_is_uniform_for_unrelated_images_and_minimal_for_a_copy():
    images, rng = torch.rand(180, 1, 4, 4, generator=torch.Generator().manual_seed(0)), np.random.default_rng(0)
    pool, control = images[81:], torch.full((1, 1, 4, 4), 0.5)
    p_values = [compute_batch_p_value(images[[i]], images[[i + 40]], control, pool, rng) for i in range(40)]
    assert 0.35 < np.mean(p_values) < 0.65
    assert compute_batch_p_value(images[:1], images[:1], control, pool, rng) == 1 / 100


def test_median_interval_matches_the_tabulated_order_statistics():
    assert estimate_median(range(1, 6)).low is None
    metric = estimate_median(range(1, 21))
    assert (metric.low, metric.value, metric.high) == (6, 10.5, 15)


def test_a_copied_batch_is_significant_with_few_decoys():
    images = torch.rand(12, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    control = torch.full((4, 1, 4, 4), 0.5)
    assert compute_batch_p_value(images[:4], images[:4], control, images[4:], np.random.default_rng(0)) < 0.01
