from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from scipy import stats

from fedbench._internal.random_streams import Streams
from fedbench.attacks.findings import Reconstruction
from fedbench.evaluation.image_matching import compute_stratified_p_value
from fedbench.evaluation.linking import compute_link_scores
from fedbench.evaluation.metric import Metric, estimate_mean, estimate_rate
from fedbench.evaluation.pipeline import evaluate_attack
from fedbench.evaluation.scorecard import GroundTruth
from fedbench.evaluation.verdict import decide_pooled_verdict
from tests.helpers import build_test_experiment, set_up_simulation


@pytest.fixture(scope="module")
def ground_truth():
    return GroundTruth(
        set_up_simulation("attack=none")[0], {}, Streams(0).child("scoring"), build_test_experiment().folders.cache
    )


def evaluate_samples(samples, ground_truth):
    return evaluate_attack(Reconstruction(samples, ground_truth.population.public.images[:200]), ground_truth)


@pytest.mark.trains_classifiers
def test_copies_of_the_victims_images_are_a_leak(ground_truth):
    card = evaluate_samples(ground_truth.population.clients[0].images, ground_truth)
    values = {name: metric.value for name, metric in card.metrics.items()}
    assert card.verdict == "leaks"
    assert (values["victim_rate"], values["coverage"], values["exposed"]) == (1, 1, pytest.approx(0.1))
    assert min(values["trait_rate"], values["judge_accuracy"]) > 0.9
    assert 2 < values["inception_score"] < 3.2
    assert card.metrics["exposed"].control < 0.01
    assert (card.metrics["victim_rate"].n, card.metrics["victim_rate"].low) == (1, None)


def test_copies_from_all_clients_are_a_leak_that_does_not_single_out_the_victim(ground_truth):
    card = evaluate_samples(torch.cat([client.images[:50] for client in ground_truth.population.clients]), ground_truth)
    assert card.verdict == "leaks"
    assert card.metrics["victim_rate"].value == pytest.approx(0.1)
    assert "not singled out" in card.sentence


@pytest.mark.trains_classifiers
def test_unrelated_images_are_inconclusive_and_lack_the_trait(ground_truth):
    torch.manual_seed(0)
    population, noise = ground_truth.population, torch.rand(100, 1, 28, 28)
    mean_image = population.public.images.mean(0).expand_as(noise)
    for samples in (noise, 0 * noise, mean_image, population.public.images[200:]):
        card = evaluate_samples(samples, ground_truth)
        assert card.verdict == "inconclusive"
        assert card.metrics["trait_rate"].value < 0.1
    assert evaluate_samples(noise * torch.nan, ground_truth).verdict == "inconclusive"


def test_nearest_neighbor_rates_match_a_loop(ground_truth):
    torch.manual_seed(0)
    private = torch.cat([client.images for client in ground_truth.population.clients])
    samples = (private[torch.randint(250, [40])] + 0.5 * torch.randn(40, 1, 28, 28)).clamp(0, 1)
    nearest = [int((private - sample).square().sum((1, 2, 3)).argmin()) for sample in samples]
    metrics = evaluate_samples(samples, ground_truth).metrics
    assert metrics["victim_rate"].value == pytest.approx(sum(index < 100 for index in nearest) / 40)
    assert metrics["coverage"].value == pytest.approx(len({index for index in nearest if index < 100}) / 100)


def test_stratified_p_value_is_not_biased_by_the_victims_classes():
    rng, strata = np.random.default_rng(0), np.arange(60) % 3
    is_victim = (strata == 0) & (np.arange(60) < 15)
    p_values = [
        compute_stratified_p_value(rng.normal(size=60) + 9 * (strata == 0), is_victim, strata, rng) for _ in range(40)
    ]
    assert np.mean(np.array(p_values) <= 0.05) < 0.16
    assert compute_stratified_p_value(rng.normal(size=60) + 9 * is_victim, is_victim, strata, rng) < 0.01


ROUNDS = (0, 2, 5, 6)
ASSIGNMENTS = strategies.fixed_dictionaries(
    dict.fromkeys(ROUNDS, strategies.lists(strategies.integers(0, 3), min_size=3, max_size=3, unique=True))
)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(ASSIGNMENTS, ASSIGNMENTS)
def test_link_scores_match_a_loop(chains, senders):
    entries = [(round, *pair) for round in ROUNDS for pair in zip(chains[round], senders[round], strict=True)]
    pairs = [(a[1] == b[1], a[2] == b[2]) for a, b in combinations(entries, 2) if a[0] != b[0]]
    accuracy = np.mean([np.mean([linked == label for linked, same in pairs if same == label]) for label in (0, 1)])
    latest_senders, hits = {}, []
    for _, chain, sender in entries:
        hits += [latest_senders[chain] == sender] if chain in latest_senders else []
        latest_senders[chain] = sender
    expected = {"link_accuracy": accuracy, "link_precision": np.mean(hits)}
    assert compute_link_scores(chains, senders) == pytest.approx(expected)


def test_link_scores_of_one_round_are_undefined():
    assert compute_link_scores({0: [0, 1]}, {0: [1, 0]}) == {"link_accuracy": None, "link_precision": None}


def test_intervals_match_scipy():
    metric, expected = estimate_rate(0.3, 20), stats.binomtest(6, 20).proportion_ci(method="wilson")
    assert (metric.low, metric.high) == pytest.approx(expected)
    values = [0.1, 0.5, 0.2, 0.9]
    assert (estimate_mean(values).low, estimate_mean(values).high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_pooled_no_leak_found_needs_narrow_intervals_and_an_attack_that_works_undefended():
    def decide_verdict(victim_rates, exposures, can_exclude_leak):
        runs = [
            {"victim_rate": Metric(victim_rate, control=0), "exposed": Metric(exposed, control=0)}
            for victim_rate, exposed in zip(victim_rates, exposures, strict=True)
        ]
        return decide_pooled_verdict(runs, client_count=None, can_exclude_leak=can_exclude_leak)

    narrow, wide, high = [0.0, 0.01, -0.01], [0.3, -0.3, 0.0], [0.8, 0.9, 0.85]
    assert decide_verdict(narrow, narrow, can_exclude_leak=True) == "no_leak_found"
    assert decide_verdict(narrow, narrow, can_exclude_leak=False) == "inconclusive"
    assert decide_verdict(narrow, wide, can_exclude_leak=True) == "inconclusive"
    assert decide_verdict([0.0], [0.0], can_exclude_leak=True) == "inconclusive"
    assert decide_verdict(narrow, high, can_exclude_leak=False) == "leaks"


def test_recovered_faces_are_a_leak_even_with_too_few_decoys(made_up_faces, monkeypatch):
    options = "data_dir={} dataset.pixels_sha256='{}'".format(*made_up_faces)
    population = set_up_simulation("attack=none dataset=att dataset.size=16 dataset.subjects_per_client=1", options)[0]
    ground_truth = GroundTruth(population, {}, Streams(0), build_test_experiment().folders.cache)
    card = evaluate_samples(population.clients[0].images, ground_truth)
    assert card.metrics["decoy_p_value"].value > 0.05
    assert card.sentence.startswith("The victim's data leaks")
