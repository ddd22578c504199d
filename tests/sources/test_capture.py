"""Attacks on captured updates, through the job that the command line runs."""

import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision.utils import save_image

from fedbench.attacks.inversion import portfolio
from fedbench.attacks.inversion.case import Recovery
from fedbench.captures import capture, write_capture
from fedbench.config import compose
from fedbench.errors import UserError
from fedbench.job import run_job
from fedbench.tasks.classification import LabelledImages
from tests.helpers import TINY, build_small_cnn, load_digits

INPUT = {"shape": (1, 28, 28), "mean": 0.1, "std": 0.3, "samples": 1, "mode": "eval"}


@pytest.fixture
def client(tmp_path):
    """A model with the gradient of one digit, which is saved in truth/."""
    torch.manual_seed(0)
    model, data = build_small_cnn(), load_digits()[1][11:12]
    cross_entropy(model((data.images - 0.1) / 0.3), data.labels).backward()
    (tmp_path / "truth").mkdir()
    save_image(data.images, tmp_path / "truth/digit.png")
    return model


def run_audit(directory, *overrides, truth=True):
    defaults = f"attack=inversion fl=capture fl.path={directory}/capture"
    defaults += " model=custom model.factory=tests.helpers:build_small_cnn"
    defaults += f" fl.truth={directory}/truth" * truth + " logger=none hardware=cpu"
    steps = [] if any(override.startswith("attack=") for override in overrides) else ["attack.steps=80"]
    run_job(compose([*defaults.split(), *steps, *overrides]), directory / "run")
    return json.loads((directory / "run/result.json").read_text())


def test_one_undefended_image_leaks(client, tmp_path):
    with capture(tmp_path / "capture", client, lr=0.1, **INPUT):
        torch.optim.SGD(client.parameters(), 0.1).step()
    result = run_audit(tmp_path)
    assert result["verdict"] == "leaks"
    assert result["metrics"]["psnr"]["value"] > 19 > 17 > result["metrics"]["psnr"]["control"]
    saved = np.array(Image.open(tmp_path / "run/reconstructions/000.png")) / 255
    assert np.abs(saved - np.load(tmp_path / "run/images.npz")["samples"][0, 0]).max() < 0.51 / 255
    assert (tmp_path / "run/report.html").read_text().count("data:image/png") == 3


def test_without_the_true_images_a_surrogate_update_is_evaluated(client, tmp_path):
    write_capture(tmp_path / "capture", client, gradient=client, **INPUT)
    result = run_audit(tmp_path, truth=False)
    assert result["verdict"] == "leaks"
    assert "psnr" not in result["metrics"]
    assert result["metrics"]["twin_psnr"]["value"] > 16


@pytest.mark.parametrize("truth", [True, False])
@pytest.mark.parametrize("attack", [[], ["attack=ggl", "prior=pca", "attack.cma.generations=8"]])
@pytest.mark.parametrize("deviation", [0.0, 1e-4, 1.0])
def test_an_update_of_zeros_or_pure_noise_never_leaks(client, tmp_path, deviation, attack, truth):
    noise = {name: deviation * torch.randn_like(value) for name, value in client.named_parameters()}
    write_capture(tmp_path / "capture", client, gradient=noise, **INPUT)
    result = run_audit(tmp_path, *attack, truth=truth)
    assert result["verdict"] == "inconclusive"
    assert all(metric["value"] is not None for name, metric in result["metrics"].items() if "lpips" not in name)
    assert np.isfinite(np.load(tmp_path / "run/images.npz")["samples"]).all()


def test_an_empty_update_of_a_model_with_few_classes(tmp_path):
    model = build_small_cnn(2)
    zeros = {name: torch.zeros_like(value) for name, value in model.named_parameters()}
    write_capture(tmp_path / "capture", model, gradient=zeros, **INPUT)
    (tmp_path / "nets.py").write_text("from tests.helpers import build_small_cnn as cnn\nbuild = lambda: cnn(2)")
    assert run_audit(tmp_path, f"model.factory={tmp_path}/nets.py:build", truth=False)["verdict"] == "inconclusive"


def test_a_surrogate_update_of_fewer_images_is_no_evidence(client, tmp_path):
    write_capture(tmp_path / "capture", client, gradient=client, **INPUT | {"samples": 50})
    result = run_audit(tmp_path, "attack.max_images=1", truth=False)
    assert result["verdict"] == "inconclusive"
    assert "1 of an update's 50 images" in result["summary"]


def test_a_diverged_search_stays_in_the_result(client, tmp_path, monkeypatch):
    diverged = Recovery(LabelledImages(torch.full((1, 1, 28, 28), torch.nan), torch.tensor([4])), "a search")
    monkeypatch.setattr(portfolio.Portfolio, "__call__", lambda self, case: diverged)
    write_capture(tmp_path / "capture", client, gradient=client, **INPUT)
    result = run_audit(tmp_path)
    assert result["verdict"] == "inconclusive"
    assert "diverged" in result["summary"]
    assert result["metrics"]["psnr"]["value"] == result["metrics"]["psnr"]["control"]


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        ({}, "attack=mgan_ai", "use attack=inversion"),
        ({}, "defense=noise", "Drop defense="),
        ({}, "fl.path=null", "needs fl.path"),
        ({"samples": 2}, "seed=0", "holds 1 images, but local.samples is 2"),
        ({"shape": (1, 32, 32)}, "seed=0", "Check input.shape"),
    ],
)
def test_an_invalid_setting_raises_a_specific_error(client, tmp_path, change, override, message):
    write_capture(tmp_path / "capture", client, gradient=client, **INPUT | change)
    with pytest.raises(UserError, match=message):
        run_audit(tmp_path, override)


NETWORKS = """
from torch import nn

class DictOutput(nn.Sequential):
    def forward(self, images):
        return {"logits": super().forward(images)}

def build_dict_output():
    return DictOutput(nn.Flatten(), nn.Linear(784, 10))

def build_vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return ViTForImageClassification(ViTConfig(image_size=28, patch_size=7, num_channels=1, num_labels=10, **sizes))

def build_batch_norm():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 26 * 26, 10))
"""


def build_network(directory, factory_name):
    """Return the network, and the override that names its factory."""
    (directory / "nets.py").write_text(NETWORKS)
    network = runpy.run_path(str(directory / "nets.py"))[factory_name]()
    return network, f"model.factory={directory}/nets.py:{factory_name}"


@pytest.mark.parametrize("factory_name", ["build_dict_output", "build_vit"])
def test_output_with_logits_is_audited_and_simulated(client, tmp_path, factory_name):
    (model, factory), data = build_network(tmp_path, factory_name), load_digits()[1][11:12]
    with capture(tmp_path / "capture", model, lr=0.1, **INPUT):
        cross_entropy(model((data.images - 0.1) / 0.3)["logits"], data.labels).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    psnr = run_audit(tmp_path, factory)["metrics"]["psnr"]
    assert psnr["value"] > psnr["control"]

    run_job(compose(f"{TINY} attack=none logger=none model=custom {factory}".split()), tmp_path / "simulation")
    assert json.loads((tmp_path / "simulation/result.json").read_text())["metrics"]["accuracy"]["value"] > 0


def test_fedbn_capture_leaks_and_discloses_the_assumed_layers(client, tmp_path):
    def copy_sent_arrays():
        return [value.numpy().copy() for name, value in model.state_dict().items() if not name.startswith("1.")]

    (model, factory), data = build_network(tmp_path, "build_batch_norm"), load_digits()[1][11:12]
    before = copy_sent_arrays()
    cross_entropy(model((data.images - 0.1) / 0.3), data.labels).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    write_capture(tmp_path / "capture", before, after=copy_sent_arrays(), lr=0.1, **INPUT | {"mode": "train"})
    result = run_audit(tmp_path, factory)
    assert result["verdict"] == "leaks"
    assert "no values for 1.weight, 1.bias" in result["summary"]


def test_a_capture_without_the_personal_head_leaks(client, tmp_path):
    gradient = {name: parameter.grad for name, parameter in client.named_parameters() if not name.startswith("9.")}
    write_capture(tmp_path / "capture", client, gradient=gradient, **INPUT)
    result = run_audit(tmp_path)
    assert result["verdict"] == "leaks"
    assert result["metrics"]["psnr"]["value"] > result["metrics"]["psnr"]["control"] + 3
