"""Weights inside checkpoints, and captures without the layers that a client does not send."""

import copy

import pytest
import torch
from torch import nn

from fedbench.captures import write_capture
from fedbench.captures.reader import UnsentLayers, read_capture
from fedbench.errors import UserError
from tests.captures.test_reader import YAML, build_deep_model, train_one_step

DESCRIPTION = {"shape": (1, 4, 4), "samples": 4, "lr": 0.1, "mode": "train"}


def omit_layer(network, index):
    return {name: value for name, value in network.state_dict().items() if not name.startswith(f"{index}.")}


def save_checkpoints(directory, network, build_checkpoint):
    (directory / "capture.yaml").write_text(YAML)
    torch.save(build_checkpoint(network.state_dict()), directory / "before.pt")
    torch.save(build_checkpoint(train_one_step(network).state_dict()), directory / "after.pt")


def build_optimizer_state():
    network = train_one_step(build_deep_model())
    (optimizer := torch.optim.Adam(network.parameters())).step()
    return optimizer.state_dict()


@pytest.fixture
def network():
    torch.manual_seed(1)
    return build_deep_model()


@pytest.mark.parametrize(
    "build_checkpoint",
    [
        lambda state: {"net": state, "epoch": 3, "optimizer": build_optimizer_state(), "loss": torch.ones(())},
        lambda state: {"model": {"name": "cnn"}, "weights": list(state.values())},
        lambda state: {"client": {"round": 2, "params": state}},
        lambda state: {"critic": nn.Linear(2, 2).state_dict(), "losses": [torch.ones(())] * 2, "net": state},
        lambda state: {"ema": build_deep_model().state_dict(), "model": state},
    ],
)
def test_weights_are_found_under_any_key(tmp_path, network, build_checkpoint):
    save_checkpoints(tmp_path, network, build_checkpoint)
    _, weights, update = read_capture(tmp_path, build_deep_model())
    torch.testing.assert_close(weights, network.state_dict())
    torch.testing.assert_close(update.delta["6.weight"], train_one_step(network)[6].weight - network[6].weight)


def test_ambiguous_checkpoint_error_lists_its_keys(tmp_path, network):
    save_checkpoints(tmp_path, network, lambda state: {"student": state, "teacher": copy.deepcopy(state)})
    with pytest.raises(UserError, match="several keys: student, teacher"):
        read_capture(tmp_path, network)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("index", [0, 1, 4])
def test_layer_missing_from_after_has_no_update(tmp_path, network, index, as_list):
    sent = omit_layer(train_one_step(network), index)
    write_capture(tmp_path, network, after=list(sent.values()) if as_list else sent, **DESCRIPTION)
    _, weights, update = read_capture(tmp_path, build_deep_model())
    torch.testing.assert_close(weights, network.state_dict())
    assert update.tensors().keys() <= sent.keys()
    torch.testing.assert_close(update.delta["6.weight"], sent["6.weight"] - network[6].weight)


def test_list_that_matches_several_layer_subsets_raises(tmp_path, network):
    write_capture(tmp_path, network, after=list(omit_layer(train_one_step(network), 5).values()), **DESCRIPTION)
    with pytest.raises(UserError, match="by name"):
        read_capture(tmp_path, network)


def test_fedbn_lists_use_the_models_normalization_layers(tmp_path, network):
    before, after = (list(omit_layer(model, 1).values()) for model in (network, train_one_step(network)))
    write_capture(tmp_path, before, after=after, **DESCRIPTION)
    unsent_layers = UnsentLayers(template := build_deep_model(), build_deep_model)
    torch.testing.assert_close(read_capture(tmp_path, template, unsent_layers)[1], network.state_dict())
    assert unsent_layers.assumed_names == ["1.weight", "1.bias", "1.running_mean", "1.running_var"]


def test_layer_missing_from_before_must_be_loaded_by_the_factory(tmp_path, network):
    def build_with_backbone():
        built = build_deep_model()
        built[0].load_state_dict(network[0].state_dict())
        return built

    def build_with_zero_bias():
        built = build_with_backbone()
        nn.init.zeros_(built[0].bias)
        return built

    def read_with(factory):
        return read_capture(tmp_path, template := factory(), UnsentLayers(template, factory))

    write_capture(tmp_path, omit_layer(network, 0), after=omit_layer(train_one_step(network), 0), **DESCRIPTION)
    torch.testing.assert_close(read_with(build_with_backbone)[1], network.state_dict())
    shared_instance = build_deep_model()
    for factory in (build_deep_model, build_with_zero_bias, lambda: shared_instance):
        with pytest.raises(UserError, match=r"Missing keys: .*0\.bias"):
            read_with(factory)
