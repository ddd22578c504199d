import math
import statistics
from itertools import combinations

import numpy as np
import pytest
import torch

from fedbench.defenses.aggregators.freqfed import FrequencyClustering
from fedbench.defenses.aggregators.robust import Krum, Median, TrimmedMean
from fedbench.errors import UserError
from fedbench.federation.messages import Update, get_trainable_parameters
from tests.helpers import TINY_TEXT, build_test_experiment, build_toy_federation, set_up_simulation

SHAPES = {"kernel": (4, 2, 3), "bias": (5,)}
ROBUST = ["krum", "median", "trimmed_mean", "freqfed"]


def draw_updates(count):
    torch.manual_seed(count)
    return [
        Update({name: torch.randn(shape) for name, shape in SHAPES.items()}, {"count": torch.tensor(n * n)}, 1 + n, n)
        for n in range(count)
    ]


def flatten_as_float64(tensors):
    return torch.cat([value.flatten().double() for value in tensors.values()])


def aggregate_updates(aggregator, updates, weights=None):
    aggregator.announce(weights)
    return flatten_as_float64(aggregator.aggregate(0, range(len(updates)), iter(updates)).tensors())


def assert_mean_of(actual, selected):
    torch.testing.assert_close(
        actual, sum(flatten_as_float64(update.tensors()) for update in selected) / len(selected), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("count", [5, 6, 10])
def test_median_and_trimmed_mean_match_coordinate_wise_reference(count):
    updates, trim_count = draw_updates(count), count // 5
    entries = torch.stack([flatten_as_float64(update.tensors()) for update in updates]).T.tolist()
    assert aggregate_updates(Median(count), updates).tolist() == pytest.approx(
        list(map(statistics.median, entries)), abs=1e-6
    )
    trimmed = [statistics.fmean(sorted(values)[trim_count:-trim_count]) for values in entries]
    assert aggregate_updates(TrimmedMean(count, 0.2), updates).tolist() == pytest.approx(trimmed, abs=1e-6)


@pytest.mark.parametrize(("count", "malicious", "keep"), [(5, 1, 1), (8, 2, 1), (9, 1, 4)])
def test_krum_matches_its_definition(count, malicious, keep):
    updates = draw_updates(count)

    def compute_score(first):
        distances = sorted(
            (flatten_as_float64(first.delta) - flatten_as_float64(other.delta)).square().sum()
            for other in updates
            if other is not first
        )
        return sum(distances[: count - malicious - 2])

    assert_mean_of(aggregate_updates(Krum(count, malicious, keep), updates), sorted(updates, key=compute_score)[:keep])


def compute_reference_spectrum(weights):
    def build_basis_vector(frequency, size):
        scale = math.sqrt((2 if frequency else 1) / size)
        return scale * np.cos(math.pi * frequency * (np.arange(size) + 0.5) / size)

    matrices = [value.reshape(len(value), -1).double().numpy() for value in weights]
    spectrum = [
        build_basis_vector(row, len(matrix)) @ matrix @ build_basis_vector(column, matrix.shape[1])
        for matrix in matrices
        for row, column in np.ndindex(matrix.shape)
        if row / len(matrix) + column / matrix.shape[1] <= 0.5 + 1e-9
    ]
    return spectrum / np.linalg.norm(spectrum)


@pytest.mark.parametrize("count", [3, 5, 8, 9])
def test_freqfed_selects_the_first_majority_of_single_linkage_clustering(count):
    updates, weights = draw_updates(count), {name: torch.randn(shape) for name, shape in SHAPES.items()}
    spectra = [compute_reference_spectrum(weights[name] + update.delta[name] for name in SHAPES) for update in updates]
    groups = {client: {client} for client in range(count)}
    for first, other in sorted(combinations(range(count), 2), key=lambda pair: -spectra[pair[0]] @ spectra[pair[1]]):
        merged = groups[first] | groups[other]
        groups |= dict.fromkeys(merged, merged)
        if len(merged) > count / 2:
            break
    assert_mean_of(
        aggregate_updates(FrequencyClustering(count), updates, weights), [updates[client] for client in merged]
    )


@pytest.mark.parametrize("name", ROBUST)
def test_one_outlier_with_a_large_sample_count_has_no_effect(name):
    aggregator = build_toy_federation([4] * 5, defenses=build_test_experiment(f"defense={name}").defenses).aggregator
    honest = draw_updates(1)[0]
    outlier = Update({key: -1e6 * value for key, value in honest.delta.items()}, {"count": torch.tensor(10**6)}, 10**6)
    assert_mean_of(aggregate_updates(aggregator, [honest, outlier, honest, honest, honest], honest.delta), [honest])
    assert aggregator.bytes_sent == 5 * (29 * 4 + 8)
    assert aggregator.aggregate(1, range(5), [honest, outlier]) is None


@pytest.mark.parametrize("name", ROBUST)
def test_small_cohort_is_rejected_and_sufficient_cohort_aggregates_buffers(name):
    defenses = build_test_experiment(f"defense={name}").defenses
    with pytest.raises(UserError, match=r"fl\.clients"):
        build_toy_federation([4, 4], defenses=defenses)
    assert build_toy_federation([4] * 5, defenses=defenses).train().model[1].num_batches_tracked == 1


@pytest.mark.parametrize("stack", ["dp", "[clip,noise,sparsify,quantize]", "secure_aggregation", *ROBUST])
def test_defenses_apply_to_lora_adapters(stack):
    _, federation, _ = set_up_simulation(TINY_TEXT, f"defense={stack} fl.clients=5 dataset.samples_per_client=4")
    before = flatten_as_float64(get_trainable_parameters(federation.model)).detach()
    change = flatten_as_float64(get_trainable_parameters(federation.train().model)) - before
    assert change.isfinite().all() and change.any()
    assert (federation.aggregator.bytes_sent == 5 * 4 * len(change)) == (stack != "secure_aggregation")
