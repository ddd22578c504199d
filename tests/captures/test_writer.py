import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedbench.captures import capture, write_capture, writer
from fedbench.captures.description import read_description
from fedbench.captures.reader import read_capture
from fedbench.errors import UserError
from fedbench.federation.messages import copy_weights
from tests.helpers import RecordingAdversary, build_toy_federation, build_toy_model, generate_noise_images

DATA = generate_noise_images(3)
DESCRIPTION = {"shape": (1, 4, 4), "samples": 3, "mode": "train", "lr": 0.1}


@pytest.fixture
def model():
    torch.manual_seed(1)
    return build_toy_model().to(memory_format=torch.channels_last)


def compute_loss(model, data=DATA):
    return cross_entropy(model(data.images), data.labels)


def train_model(model, epochs=1, batch_size=3, momentum=0.0):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    for _ in range(epochs):
        for index in torch.arange(3).split(batch_size):
            optimizer.zero_grad()
            compute_loss(model, DATA[index]).backward()
            optimizer.step()


def assert_replays(directory):
    """Training from the capture's weights and config on the true data reproduces its update."""
    training_config, weights, update = read_capture(directory, build_toy_model())
    recorder = RecordingAdversary()
    federation = build_toy_federation([3], adversary=recorder, **training_config.model_dump())
    copy_weights(federation.model.state_dict(), weights)
    federation.train()
    replayed = recorder.observations[0].updates[0].tensors()
    assert "0.weight" in update.delta
    torch.testing.assert_close(update.tensors(), {name: replayed[name] for name in update.tensors()})


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_context_manager_capture_replays(mode, tmp_path, model):
    local = {"epochs": 5, "batch_size": 2, "momentum": 0.5}
    with capture(tmp_path / "new", model.train(mode == "train"), **DESCRIPTION | local | {"mode": mode}):
        train_model(model, **local)
    assert_replays(tmp_path / "new")


def test_flower_array_lists_replay(tmp_path, model):
    received = [value.numpy().copy() for value in model.state_dict().values()]
    train_model(model)
    write_capture(tmp_path, received, after=[value.numpy() for value in model.state_dict().values()], **DESCRIPTION)
    assert_replays(tmp_path)


@pytest.mark.parametrize("from_autograd", [False, True])
def test_gradients_replay(from_autograd, tmp_path, model):
    compute_loss(model).backward()
    gradient = torch.autograd.grad(compute_loss(model), list(model.parameters())) if from_autograd else model
    write_capture(tmp_path, model.eval(), gradient=gradient, **DESCRIPTION | {"lr": None})
    assert_replays(tmp_path)


def test_description_accepts_arrays_and_tensors(tmp_path, model):
    overrides = {"shape": DATA.images.shape[1:], "mean": torch.tensor([0.25]), "std": 2, "samples": np.int64(3)}
    with capture(str(tmp_path), model, **DESCRIPTION | overrides):
        train_model(model)
    assert read_description(tmp_path).input.model_dump() == {"shape": [1, 4, 4], "mean": [0.25], "std": [2.0]}


def test_state_dict_that_shares_memory_with_the_model_raises(tmp_path, model):
    before = model.state_dict()
    train_model(model)
    with pytest.raises(UserError, match="share memory"):
        write_capture(tmp_path, before, after=model, **DESCRIPTION)
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_raise_before_training(tmp_path, model):
    with pytest.raises(UserError, match=r"local\.lr"), capture(tmp_path, model, **DESCRIPTION | {"lr": None}):
        pytest.fail("trained")
    with pytest.raises(UserError, match="either"):
        write_capture(tmp_path, model, **DESCRIPTION)
    with pytest.raises(UserError, match="backward"):
        write_capture(tmp_path, model, gradient=model, **DESCRIPTION)


def test_overwrite_is_explicit_and_atomic(tmp_path, model, monkeypatch):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(*_):
        raise OSError("disk full")

    (tmp_path / "nets.py").touch()
    with capture(tmp_path, model, **DESCRIPTION):
        train_model(model)
    first, before = read_files(), copy.deepcopy(model)
    train_model(model)
    arguments = DESCRIPTION | {"gradient": [value.grad for value in model.parameters()]}
    with pytest.raises(UserError, match="overwrite=True"):
        write_capture(tmp_path, before, **arguments)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(writer.torch, "save", raise_disk_full)
        write_capture(tmp_path, before, overwrite=True, **arguments)
    assert read_files() == first
    write_capture(tmp_path, before, overwrite=True, **arguments)
    assert set(read_files()) == {"nets.py", "capture.yaml", "before.safetensors", "gradient.pt"}
    assert_replays(tmp_path)


def test_home_directory_is_expanded(tmp_path, model, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with capture("~/update", model, **DESCRIPTION):
        train_model(model)
    assert_replays(tmp_path / "update")
