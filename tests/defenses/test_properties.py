"""Properties of aggregators and postprocessors that hold for any updates."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench.defenses.aggregators.freqfed import FrequencyClustering
from fedbench.defenses.aggregators.robust import Krum, Median, TrimmedMean
from fedbench.defenses.postprocessors.compression import Quantization, Sparsification
from fedbench.defenses.postprocessors.perturbation import GradientNoise, clip_norm
from fedbench.federation.aggregation import Aggregator, compute_weighted_mean
from fedbench.federation.messages import Update
from fedbench.federation.settings import TrainingConfig
from tests.defenses.helpers import flatten_tensors

MIN_CLIENTS, MAX_CLIENTS = 5, 9
ROBUST = {
    "krum": lambda: Krum(MIN_CLIENTS, malicious=1, keep=2),
    "median": lambda: Median(MIN_CLIENTS),
    "trimmed_mean": lambda: TrimmedMean(MIN_CLIENTS, 0.2),
}
AGGREGATORS = ROBUST | {"fedavg": Aggregator, "freqfed": lambda: FrequencyClustering(MIN_CLIENTS)}
quick = settings(derandomize=True, deadline=None, max_examples=20)


@st.composite
def draw_updates(draw):
    """Updates of a matrix and of three tensors with up to four axes. Values are Gaussian, so that none tie."""
    shapes = [(6, 5), *draw(st.lists(st.lists(st.integers(1, 4), max_size=4), min_size=3, max_size=3))]
    sample_counts = draw(st.lists(st.integers(1, 500), min_size=MIN_CLIENTS, max_size=MAX_CLIENTS))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32 - 1)))
    return [
        Update(
            {f"layer{i}": torch.randn(shape, generator=generator) for i, shape in enumerate(shapes)}, {}, count, sender
        )
        for sender, count in enumerate(sample_counts)
    ]


def map_delta(update, function):
    return replace(update, delta={name: function(value) for name, value in update.delta.items()})


def aggregate_updates(name, updates):
    aggregator = AGGREGATORS[name]()
    aggregator.announce(map_delta(updates[0], torch.ones_like).delta)
    return flatten_tensors(aggregator.aggregate(0, range(len(updates)), iter(updates)).delta)


def assert_within_range(actual, updates):
    low, high = torch.stack([flatten_tensors(update.delta) for update in updates]).aminmax(dim=0)
    assert ((low - 1e-5 <= actual) & (actual <= high + 1e-5)).all()


@pytest.mark.parametrize("name", AGGREGATORS)
@quick
@given(draw_updates(), st.data())
def test_aggregate_is_bounded_permutation_invariant_and_does_not_mutate_updates(name, updates, data):
    originals = [flatten_tensors(update.delta) for update in updates]
    actual = aggregate_updates(name, updates)
    torch.testing.assert_close([flatten_tensors(update.delta) for update in updates], originals, rtol=0, atol=0)
    assert_within_range(actual, updates)
    torch.testing.assert_close(aggregate_updates(name, data.draw(st.permutations(updates))), actual)


@pytest.mark.parametrize("name", [*ROBUST, "fedavg"])
@quick
@given(draw_updates())
def test_aggregate_is_affine_equivariant(name, updates):
    transformed = [map_delta(update, lambda value: 3 - 2 * value) for update in updates]
    torch.testing.assert_close(aggregate_updates(name, transformed), 3 - 2 * aggregate_updates(name, updates))


@pytest.mark.parametrize("name", ROBUST)
@quick
@given(draw_updates())
def test_robust_aggregate_with_one_outlier_stays_within_range_of_other_updates(name, updates):
    outlier = replace(map_delta(updates[0], lambda value: 1e4 * value), samples=10**9)
    assert_within_range(aggregate_updates(name, [outlier, *updates[1:]]), updates[1:])


@quick
@given(draw_updates(), st.data())
def test_fedavg_weights_by_sample_count_and_is_associative(updates, data):
    split, total = data.draw(st.integers(1, len(updates) - 1)), sum(update.samples for update in updates)
    mean = compute_weighted_mean([compute_weighted_mean(updates[:split]), compute_weighted_mean(updates[split:])])
    expected = sum(flatten_tensors(update.delta) * update.samples / total for update in updates)
    torch.testing.assert_close(flatten_tensors(mean.delta), expected)
    assert (mean.samples, mean.contributors) == (total, len(updates))


@quick
@given(draw_updates(), st.floats(-3, 3, allow_subnormal=False))  # earlier runs in the process may flush subnormals
def test_clipping_preserves_direction_and_meets_bound(updates, log_bound):
    for update in updates:
        before, after = flatten_tensors(update.delta), flatten_tensors(clip_norm(update.delta, 10**log_bound))
        assert after.norm().item() == pytest.approx(min(10**log_bound, before.norm().item()), rel=1e-5)
        torch.testing.assert_close(after / after.norm(), before / before.norm())


@quick
@given(draw_updates(), st.integers(0, 999))
def test_sparsification_zeroes_only_the_smallest_entries(updates, per_mille):
    for name, after in Sparsification(per_mille / 1000).transform(updates[0], None, None).delta.items():
        before, is_kept = updates[0].delta[name], after != 0
        assert (~is_kept).sum() == per_mille * before.numel() // 1000
        assert after[is_kept].equal(before[is_kept])
        assert (before[~is_kept].abs() <= before[is_kept].abs().min()).all()


@quick
@given(draw_updates(), st.integers(2, 10))
def test_quantization_is_idempotent_with_error_of_at_most_half_a_step(updates, bits):
    quantized = Quantization(bits).transform(updates[0], None, None)
    for name, before in updates[0].delta.items():
        assert (quantized.delta[name] - before).abs().max() <= before.abs().max() / (2**bits - 2) + 1e-6
    torch.testing.assert_close(Quantization(bits).transform(quantized, None, None).delta, quantized.delta)


@pytest.mark.parametrize(
    "defense", [GradientNoise(0.1, TrainingConfig(rounds=1, lr=0.1)), Sparsification(0.5), Quantization(3)]
)
@quick
@given(draw_updates())
def test_postprocessor_changes_only_a_copy_of_the_delta(defense, updates):
    update = replace(updates[0], buffers={"count": torch.tensor(3)})
    before = flatten_tensors(update.delta)
    defended = defense.transform(update, None, None)
    assert flatten_tensors(update.delta).equal(before) and not flatten_tensors(defended.delta).equal(before)
    assert map_delta(defended, torch.Tensor.size) == map_delta(update, torch.Tensor.size)
