import logging

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import vgg16

from fedbench.evaluation import perceptual
from fedbench.evaluation.perceptual import compute_lpips, compute_ssim


@pytest.fixture(autouse=True)
def clear_weights_cache():
    perceptual._find_weights.cache_clear()
    yield
    perceptual._find_weights.cache_clear()


def build_noisy_pairs(channels, size):
    """Three copies of an image, and the same with no, some and much noise."""
    images = torch.linspace(0.2, 0.8, size).expand(3, channels, size, size)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return images, (images + torch.tensor([0, 0.03, 0.3]).view(3, 1, 1, 1) * noise).clamp(0, 1)


@pytest.mark.parametrize("shape", [(1, 8), (1, 28), (3, 32)])
def test_ssim_decreases_with_noise(shape):
    left, right = build_noisy_pairs(*shape)
    same, near, far = compute_ssim(left, right).tolist()
    assert same == pytest.approx(1) and same > near > far
    assert compute_ssim(left[1:2], right[1:2]).tolist() == pytest.approx([near], abs=1e-4)


@pytest.mark.parametrize("shape", [(1, 8), (1, 28), (3, 32)])
def test_lpips_increases_with_noise(shape):
    left, right = build_noisy_pairs(*shape)
    before = torch.get_rng_state()
    scores = compute_lpips(left, right, download=False)
    if scores is None:
        pytest.skip("needs VGG-16's weights on disk")
    same, near, far = scores.tolist()
    assert same == pytest.approx(0, abs=1e-6) and same < near < far
    assert compute_lpips(left[1:2], right[1:2]).tolist() == pytest.approx([near], abs=1e-4)
    assert torch.equal(before, torch.get_rng_state())
    assert perceptual._load_network.cache_info().misses == 1


@pytest.mark.parametrize("download", [False, True])
def test_lpips_without_weights_is_none_and_logs_one_hint(download, monkeypatch, caplog):
    hub, requests = pytest.importorskip("huggingface_hub"), []

    def raise_not_found(*names):
        requests.append(names)
        raise hub.errors.LocalEntryNotFoundError("not found")

    monkeypatch.setattr(hub, "hf_hub_download", raise_not_found)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
    with caplog.at_level(logging.INFO, perceptual.__name__):
        assert [compute_lpips(*build_noisy_pairs(1, 8), download=download) for _ in range(2)] == [None, None]
    assert len(requests) == download
    assert caplog.text.count("hf download") == 1


def test_the_network_is_built_with_the_fitted_heads(tmp_path):
    save_file(vgg16().features.state_dict(prefix="features."), path := str(tmp_path / "vgg.safetensors"))
    heads = perceptual._load_network.__wrapped__(path).lins
    assert all((weight >= 0).all() and weight.any() for weight in heads.parameters())  # random ones have both signs
