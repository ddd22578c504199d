import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedbench._internal.cache import load_or_compute


@pytest.mark.parametrize("name", ["pca", "dct"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 224, 224), (3, 6, 10)])
def test_linear_priors_support_any_shape_and_few_images(name, shape, load_settings, build_context, build_checked_prior):
    build_checked_prior(load_settings(name), build_context(shape, count=12))


def test_component_count_is_limited_by_the_data(load_settings, build_context):
    assert load_settings("pca")(build_context(count=10)).latent == 9
    assert load_settings("pca", components=4)(build_context(count=10)).latent == 4
    assert load_settings("dct")(build_context((1, 8, 8))).latent == 64


@pytest.mark.parametrize(("name", "components"), [("pca", 13), ("dct", 48)])
def test_held_out_images_have_standard_normal_latents(name, components, load_settings, build_context):
    linear = load_settings(name, components=components)(build_context(count=400)).generator
    mean = linear(torch.zeros(1, components))
    axes = (linear(torch.eye(components)) - mean).flatten(1)
    unseen = build_context(count=400, seed=1).public.images
    latents = ((unseen - mean).flatten(1) @ axes.T / axes.square().sum(1))[:, :12]
    assert latents.mean(0).abs().max() < 0.25
    assert (latents.std(0) - 1).abs().max() < 0.2
    assert (mean + (latents @ axes[:12]).view_as(unseen) - unseen).square().mean() < 1e-3


def test_concurrent_callers_compute_an_entry_once(tmp_path):
    calls = []

    def compute_entry():
        calls.append(time.sleep(0.1))
        return {"value": torch.ones(1)}

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: load_or_compute(tmp_path, ["key"], compute_entry), range(2)))
    assert len(calls) == 1 and all(result["value"] == 1 for result in results)
