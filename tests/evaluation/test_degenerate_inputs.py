"""A metric that cannot be computed is None, and no attack or evaluator crashes on degenerate images."""

import math
from dataclasses import astuple, replace

import pytest
import torch

from fedbench.evaluation import classifiers
from fedbench.evaluation.metric import (
    Metric,
    estimate_mean,
    estimate_median,
    estimate_rate,
    estimate_rate_difference,
    estimate_rate_from_values,
    estimate_ratio,
)
from fedbench.evaluation.perceptual import compute_lpips, compute_ssim
from fedbench.experiment import run_experiment
from fedbench.tasks.classification import LabelledImages
from tests.helpers import TINY, TINY_GAN, build_test_experiment

ATTACKS = {
    "inversion": "attack.steps=2 attack.victims=2",
    "idlg": "attack.steps=1 attack.restarts=1 attack.victims=1",
    "ggl": "prior=pca attack.cma.generations=1 attack.victims=1",
    "mgan_ai": f"{TINY_GAN} attack.samples=1",
    "patch": "attack.size=2 dataset=mnist_5k defense=poison_filter",
}
DATASETS = {
    "non_square": {"shape": (1, 5, 6)},
    "one_pixel": {"shape": (3, 1, 1)},
    "constant": {"shape": (1, 2, 9), "is_constant": True},
    "one_class": {"class_count": 1},
    "one_sample": {"sample_count": 1},
}


def build_dataset(base, shape=(1, 8, 8), is_constant=False, class_count=3, sample_count=12):
    def convert(data, count=sample_count, modulus=class_count):
        labels = data.labels[:count] % modulus
        images = torch.full((len(labels), *shape), 0.5) if is_constant else torch.rand(len(labels), *shape)
        return LabelledImages(images, labels)

    def load_population(*arguments):
        population = base(*arguments)
        trait = population.trait
        return replace(
            population,
            clients=[convert(client) for client in population.clients],
            public=convert(population.public),
            test=convert(population.test),
            classes=class_count,
            trait=replace(trait, train=convert(trait.train, None, 2), test=convert(trait.test, modulus=2)),
        )

    return load_population


@pytest.mark.parametrize(
    ("attack", "dataset"),
    [(attack, dataset) for attack in ATTACKS for dataset in DATASETS if (attack, dataset) != ("patch", "one_pixel")],
)
def test_degenerate_images_give_a_result(attack, dataset, monkeypatch):
    monkeypatch.setattr(classifiers, "STEP_COUNT", 4)
    built = build_test_experiment(TINY, f"model=mlp attack={attack}", ATTACKS[attack])
    card = run_experiment(replace(built, dataset=build_dataset(built.dataset, **DATASETS[dataset]))).card
    assert card.verdict != "no_leak_found"
    assert not any(
        part is not None and math.isnan(part) for metric in card.metrics.values() for part in astuple(metric)
    )
    assert card.metrics.keys() <= {spec.name for spec in card.specs}
    if "ssim" in card.metrics:
        assert (card.metrics["ssim"].value is None) == ("shape" in DATASETS[dataset])
        assert card.metrics["psnr"].value is not None


@pytest.mark.parametrize("size", [(6, 6), (6, 11), (10, 7)])
def test_ssim_is_computed_from_six_pixels_a_side(size):
    images = torch.rand(2, 1, *size)
    assert compute_ssim(images, images).tolist() == pytest.approx([1, 1])
    assert compute_ssim(images[..., :5], images[..., :5]) is None


def test_lpips_is_undefined_for_two_channels():
    assert compute_lpips(torch.rand(1, 2, 16, 16), torch.rand(1, 2, 16, 16)) is None


@pytest.mark.parametrize("values", [[], [math.nan], [0.5, math.nan] * 4])
def test_statistics_of_undefined_values_are_none(values):
    ones = [1.0] * len(values)
    for metric in (
        estimate_mean(values),
        estimate_median(values),
        estimate_rate_from_values(values),
        estimate_ratio(values, ones),
        estimate_ratio(ones, values),
    ):
        assert (metric.value, metric.low, metric.high) == (None, None, None)
        assert estimate_rate_difference(metric, estimate_rate(0.5, 10)).value is None


def test_a_metric_never_holds_nan():
    assert estimate_mean([1.0, math.inf]).value is None
    assert Metric(math.nan, control=math.nan) == Metric(None)
