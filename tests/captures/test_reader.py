import argparse
import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.functional import cross_entropy

from fedbench.captures import tensor_files
from fedbench.captures.description import read_description
from fedbench.captures.reader import read_capture
from fedbench.errors import UserError
from fedbench.federation.settings import TrainingConfig
from tests.helpers import build_toy_model, generate_noise_images

YAML = """input: {shape: [1, 4, 4], mean: [0.5], std: [0.5]}
local: {samples: 4, batch_size: 2, epochs: 3, lr: 0.1, mode: train}
"""


def build_deep_model():
    """More than ten entries, so that arr_10 must sort after arr_9."""
    return nn.Sequential(*build_toy_model(), nn.Linear(3, 3), nn.Linear(3, 3))


def train_one_step(network):
    data, trained = generate_noise_images(4), copy.deepcopy(network)
    cross_entropy(trained(data.images), data.labels).backward()
    torch.optim.SGD(trained.parameters(), 0.1).step()
    return trained


@pytest.fixture
def network():
    torch.manual_seed(1)
    return build_deep_model()


@pytest.fixture
def directory(tmp_path, network):
    (tmp_path / "capture.yaml").write_text(YAML)
    torch.save(network.state_dict(), tmp_path / "before.pt")
    torch.save(train_one_step(network).state_dict(), tmp_path / "after.pt")
    return tmp_path


def add_prefix(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def convert_to_arrays(state):
    return [value.numpy() for value in state.values()]


SETTINGS = [argparse.Namespace(lr=0.1), Path("data"), np.float64(0.9), OmegaConf.create({"a": [1, {"b": 2}]})]
WRITERS = {
    "checkpoint": lambda state, path: torch.save({"hyper_parameters": SETTINGS, "state_dict": state}, f"{path}.ckpt"),
    "safetensors": lambda state, path: save_file(state, f"{path}.safetensors"),
    "list": lambda state, path: torch.save(list(state.values()), f"{path}.pt"),
    "npz by name": lambda state, path: np.savez(path, **dict(zip(state, convert_to_arrays(state), strict=True))),
    "flower": lambda state, path: np.savez(path, *convert_to_arrays(state)),
    "flower, averaged": lambda state, path: np.savez(
        path, *(np.atleast_1d(a).astype(float) for a in convert_to_arrays(state))
    ),
    "wrapped": lambda state, path: torch.save(add_prefix(state, "_orig_mod.module."), f"{path}.pth"),
    "lightning": lambda state, path: torch.save({"epoch": 1, "state_dict": add_prefix(state, "net.")}, f"{path}.ckpt"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_file_format_gives_the_same_update(form, tmp_path, network):
    before, after = network.state_dict(), train_one_step(network).state_dict()
    (tmp_path / "capture.yaml").write_text(YAML)
    WRITERS[form](before, tmp_path / "before")
    WRITERS[form](after, tmp_path / "after")
    training_config, weights, update = read_capture(tmp_path, build_deep_model())
    assert training_config == TrainingConfig(clients=1, rounds=1, shuffle=False, lr=0.1, batch_size=2, local_epochs=3)
    assert (update.samples, update.sender) == (4, 0)
    torch.testing.assert_close(weights, before, rtol=0, atol=0)
    torch.testing.assert_close(update.buffers, {name: after[name] for name, _ in network.named_buffers()})
    for name, _ in network.named_parameters():
        torch.testing.assert_close(update.delta.get(name, torch.zeros_like(before[name])), after[name] - before[name])


@pytest.mark.parametrize("form", ["missing", "none", "parameters", "trainable"])
def test_gradient_is_one_full_batch_step_without_frozen_layers(form, directory, network):
    network[0].requires_grad_(False)
    gradient = {name: value.grad for name, value in train_one_step(network).named_parameters()}
    present = {name: value for name, value in gradient.items() if value is not None}
    forms = {"missing": present, "none": gradient, "parameters": [*gradient.values()], "trainable": [*present.values()]}
    (directory / "after.pt").unlink()
    torch.save(forms[form], directory / "gradient.pt")
    training_config, _, update = read_capture(directory, network)
    assert (
        training_config
        == read_description(directory).build_training_config()
        == TrainingConfig(clients=1, rounds=1, shuffle=False, lr=1.0)
    )
    torch.testing.assert_close(update.delta, {name: -value for name, value in present.items()}, rtol=0, atol=0)
    assert update.buffers == {}


def test_unchanged_layer_is_omitted_unless_all_are_unchanged(directory, network, caplog):
    network[4].requires_grad_(False)
    torch.save(dict(train_one_step(network).named_parameters()), directory / "after.pt")
    update = read_capture(directory, build_deep_model())[2]
    assert "4.weight" not in update.delta
    assert not update.buffers
    torch.save(network.state_dict(), directory / "after.pt")
    assert not read_capture(directory, network)[2].delta["4.weight"].any()
    assert "state_dict()" in caplog.text


@pytest.mark.parametrize(("dtype", "change"), [(torch.float64, 2**-40), (torch.float16, 2**-8), (torch.bfloat16, 0.5)])
def test_delta_is_exact_in_any_precision(dtype, change, directory):
    for role, value in (("before", 1), ("after", 1 + change)):
        torch.save({"weight": torch.full([1, 2], value, dtype=dtype)}, directory / f"{role}.pt")
    _, weights, update = read_capture(directory, nn.Linear(2, 1, bias=False))
    torch.testing.assert_close(weights["weight"], torch.ones(1, 2))
    torch.testing.assert_close(update.delta["weight"], torch.full([1, 2], change), rtol=0, atol=0)


def test_frozen_layer_returned_in_half_precision_is_omitted(directory, network):
    network[4].requires_grad_(False)
    torch.save(train_one_step(network).half().state_dict(), directory / "after.pt")
    assert {"4.weight", "6.weight"} & read_capture(directory, network)[2].delta.keys() == {"6.weight"}


def test_tied_weights_are_read_once_under_either_name(directory, network):
    network[6].weight = network[5].weight
    with pytest.raises(UserError, match=r"two different values for 5\.weight"):
        read_capture(directory, network)
    trained = train_one_step(network)
    (directory / "before.pt").unlink()
    save_model(network, str(directory / "before.safetensors"))
    torch.save({name: v for name, v in trained.state_dict().items() if name != "5.weight"}, directory / "after.pt")
    _, weights, update = read_capture(directory, network)
    assert "6.weight" not in weights | update.delta
    torch.testing.assert_close(update.delta["5.weight"], trained[5].weight - network[5].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"4.bias": None, "fc.bias": torch.ones(3)}, r"Missing keys: 4\.bias\. Unexpected keys: fc\.bias"),
        ({"4.bias": torch.ones(5)}, r"4\.bias is \[5\] where the model has \[3\]"),
        ({"4.bias": torch.tensor([0, torch.nan, 0])}, r"NaN or infinite values in 4\.bias"),
        ({"4.bias": torch.tensor([0, torch.inf, 0])}, r"NaN or infinite values in 4\.bias"),
        ({"4.bias": torch.ones(3, dtype=torch.int8)}, r"integers in 4\.bias"),
        ({"epoch": 3}, "entry epoch"),
        ({"4.bias": np.ones(3)}, r"entry 4\.bias \(NumPy array"),
        ({"a." * 501: torch.ones(3)}, "up to 1000 characters"),
        ({"4.bias": torch.ones(1).expand(2**40)}, "the limit is"),
    ],
)
@pytest.mark.parametrize("file", ["before.pt", "after.pt"])
def test_invalid_tensor_is_reported(change, message, file, directory, network):
    torch.save(network.state_dict() | change, directory / file)
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        read_capture(directory, network)


@pytest.mark.parametrize(
    ("content", "message"), [([torch.ones(1)] * 3, "lists 3 arrays"), (torch.ones(1), "one Tensor")]
)
def test_unnamed_tensors_must_match_the_model(content, message, directory, network):
    torch.save(content, directory / "after.pt")
    with pytest.raises(UserError, match=message):
        read_capture(directory, network)


@pytest.mark.parametrize("form", ["safetensors", "list", "flower"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_truncated_file_is_reported(form, fraction, directory, network):
    (directory / "after.pt").unlink()
    WRITERS[form](network.state_dict(), directory / "after")
    (path,) = directory.glob("after.*")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{path.name}.*truncated"):
        read_capture(directory, network)


@pytest.mark.parametrize("name", ["after.npz", "after.pt", "after.safetensors"])
def test_oversized_file_raises_before_loading(name, directory, network, monkeypatch):
    monkeypatch.setattr(tensor_files, "EXTRA_BYTES", 100_000)
    (directory / "after.pt").unlink()
    if name == "after.safetensors":
        (directory / name).write_bytes(bytes(10**6))
    else:
        with (directory / name).open("wb") as file:
            np.savez_compressed(file, np.zeros(10**6, dtype=object))
        assert (directory / name).stat().st_size < 100_000
    with pytest.raises(UserError, match=f"{name} takes .* the limit is"):
        read_capture(directory, network)


def test_loading_runs_no_code(directory, network):
    marker = directory / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"0.weight": Payload()}, directory / "after.pt")
    with pytest.raises(UserError, match=r"\(_?io\.open\), which could run code"):
        read_capture(directory, network)
    (directory / "after.pt").unlink()
    np.savez(directory / "after.npz", np.array([Payload()]))
    with pytest.raises(UserError, match="plain arrays"):
        read_capture(directory, network)
    (directory / "capture.yaml").write_text(f"input: !!python/object/apply:builtins.open ['{marker}', w]")
    with pytest.raises(UserError, match="YAML"):
        read_capture(directory, network)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("gradient.npz", "after.pt and gradient.npz"),
        ("before.npz", "before.npz and before.pt"),
        ("before.pt", r"no before\.\*"),
        ("after.pt", r"no after\.\* or gradient\.\*"),
        ("capture.yaml", "no capture.yaml"),
    ],
)
def test_missing_or_duplicate_file_is_reported(file, message, directory):
    path = directory / file
    path.unlink() if path.exists() else path.touch()
    with pytest.raises(UserError, match=message):
        read_description(directory)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr: 0.1, ", "", "local.lr needs a value"),
        ("lr: 0.1", "lr: -1", "local.lr=-1"),
        ("lr: 0.1", "lr: 0.1, lr: 0.2", "duplicate key lr"),
        ("epochs", "epoch", "local.epoch is not a setting"),
        ("train", "'${oc.env:HOME}'", r"local.mode=\$"),
        ("[1, 4, 4]", "[4, 4, 1]", r"\[channels, height, width\]"),
        ("mean: [0.5]", "mean: [0.5, 0.5, 0.5]", "one for each channel"),
        ("mean: [0.5]", "mean: [127.5]", "divide both by 255"),
        ("std: [0.5]", "std: [0]", "input.std"),
        ("input:", "format: 2\ninput:", "format=2"),
        ("train}", "train", "line 2"),
        (YAML, "", "input needs a value"),
        (YAML, "[]", "the file should hold"),
    ],
)
def test_invalid_description_is_reported(old, new, message, directory):
    (directory / "capture.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(UserError, match=f"capture.yaml.*{message}"):
        read_description(directory)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_description_accepts_other_encodings_and_scalars(encoding, directory):
    expected = read_description(directory)
    typed = YAML.replace("0.1", "1e-1").replace("[0.5]", "0.5")
    (directory / "capture.yaml").write_text(typed, encoding, newline="\r\n")
    assert read_description(directory) == expected


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(ALIASES, "more than 200", id="aliases"),
        pytest.param(json.dumps(ALIASES), "should hold", id="quoted aliases"),
        pytest.param("a: &a [*a]", "more than 200", id="cycle"),
        pytest.param("a:\n" + "- " * 5000, "cannot be read", id="nesting"),
        pytest.param(YAML + "#" * 2**14, "the limit is", id="size"),
    ],
)
def test_oversized_description_raises(content, message, directory):
    (directory / "capture.yaml").write_text(content)
    with pytest.raises(UserError, match=f"capture.yaml.*{message}"):
        read_description(directory)


def test_description_accepts_yaml_aliases(directory):
    expected = read_description(directory)
    (directory / "capture.yaml").write_text(YAML.replace("mean: [0.5], std: [0.5]", "mean: &half [0.5], std: *half"))
    assert read_description(directory) == expected


def test_package_imports_neither_lightning_nor_hydra_and_defers_torch():
    code = """
import importlib, pkgutil, sys
import fedbench.captures.description
assert "torch" not in sys.modules
for module in pkgutil.iter_modules(fedbench.captures.__path__, "fedbench.captures."):
    importlib.import_module(module.name)
assert "fedbench.captures.reader" in sys.modules
assert not {"lightning", "lightning_fabric", "pytorch_lightning", "hydra"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
