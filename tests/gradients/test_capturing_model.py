"""Gradient matching checks its fast paths on the actual model, and uses autograd where they do not hold."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from fedbench.api import run
from fedbench.gradients.capturing_model import CapturingModel
from fedbench.gradients.inner_products import TargetGradient
from fedbench.gradients.introspection import find_dominant_dense_layer
from fedbench.gradients.objectives import WholeGradient
from fedbench.gradients.surrogate_relu import use_surrogate_relu
from tests.gradients.test_inner_products import compute_gradient, compute_reference_distance
from tests.helpers import TINY, set_up_simulation

STATEFUL_MODEL = """
from torch import nn

class Stateful(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(676, 10))
        self.call_count = 0

    def forward(self, images):
        self.call_count += 1
        return super().forward(images) * (1 + self.call_count % 7 / 100)
"""


class Network(nn.Module):
    def __init__(self, apply_hidden=lambda layer, values: layer(values)):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(32, 32), nn.Linear(32, 3)
        self.apply_hidden = apply_hidden

    def forward(self, images):
        return self.head(self.apply_hidden(self.hidden, self.conv(images).tanh().flatten(1)).tanh())


class MaskedLinear(nn.Linear):
    def forward(self, inputs):
        return functional.linear(inputs, self.weight.tril(), self.bias)


def build_with_gradient_hook():
    model = Network()
    model.hidden.weight.register_hook(torch.tril)
    return model


def build_with_layer(layer):
    model = Network()
    model.hidden = layer
    return model


MODELS = {
    "gradient_hook": build_with_gradient_hook,
    "batch_mean": lambda: Network(lambda layer, values: layer(values - 0.5 * values.mean(0))),
    "reordered_rows": lambda: Network(lambda layer, values: layer(values.flip(0)).flip(0)),
    "fixed_batch_size": lambda: Network(lambda layer, values: layer(values.view(2, 32))),
    "no_grad_call": lambda: Network(lambda layer, values: layer(values) * torch.no_grad()(layer)(values)),
    "checkpointed": lambda: Network(lambda layer, values: checkpoint(layer, values, use_reentrant=False)),
    "masked": lambda: build_with_layer(MaskedLinear(32, 32)),
}


@pytest.mark.parametrize("name", MODELS)
def test_distances_and_their_derivatives_match_autograd(name):
    torch.manual_seed(0)
    model, labels, batches = MODELS[name](), torch.tensor([0, 2]), torch.rand(4, 2, 1, 4, 4)
    target = TargetGradient(compute_gradient(model, batches[0], labels))
    objective = WholeGradient(CapturingModel(model, batches[0]), target, labels, "squared")
    candidates = batches[1:].clone().requires_grad_()
    actual = objective.compute_distances(candidates)
    expected = torch.stack(
        [compute_reference_distance(compute_gradient(model, batch, labels), target, "squared") for batch in candidates]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
    derivatives = (torch.autograd.grad(value.sum(), candidates)[0] for value in (actual, expected))
    torch.testing.assert_close(*derivatives, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["mlp", "small_cnn model.batch_norm=true", "mgan_cnn", "lenet", "resnet18"])
@pytest.mark.parametrize("is_training", [False, True])
def test_built_in_models_use_the_fast_path_and_keep_their_state(name, is_training):
    population, federation, _ = set_up_simulation(f"attack=none model={name}", TINY)
    model, batches = federation.model.train(is_training), torch.rand(2, 2, *population.shape)
    buffers, random_state = [value.clone() for value in model.buffers()], torch.get_rng_state()
    capturing_model = CapturingModel(model, batches[0])
    assert capturing_model.layers.is_factored
    assert capturing_model.can_batch(batches)
    torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random_state)


def test_inversion_runs_on_a_model_that_falls_back_to_autograd(tmp_path, caplog):
    (tmp_path / "stateful.py").write_text(STATEFUL_MODEL)
    model = ["model=custom", f"model.factory={tmp_path}/stateful.py:Stateful"]
    with caplog.at_level("DEBUG", "fedbench"):
        run(["attack=inversion", *model, "fl.clients=1", "attack.steps=10", "logger=none"], tmp_path / "run")
    assert "so autograd is used" in caplog.text
    assert "psnr" in (tmp_path / "run/result.json").read_text()


def test_dropout_keeps_the_fast_path():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3))
    assert CapturingModel(model, torch.rand(2, 1, 4, 4)).layers.is_factored


def test_dominant_dense_layer_requires_a_factored_weight_gradient():
    images = torch.rand(3, 1, 4, 4)
    assert find_dominant_dense_layer(Network(), images) == "hidden"
    for model in (
        build_with_gradient_hook(),
        build_with_layer(MaskedLinear(32, 32)),
        build_with_layer(weight_norm(nn.Linear(32, 32))),
        Network(lambda layer, values: layer(layer(values))),
        Network(lambda layer, values: layer(values) @ layer.weight),
    ):
        assert find_dominant_dense_layer(model, images) is None


def test_surrogate_relu_preserves_subclassed_and_in_place_activations():
    class ShiftedReLU(nn.ReLU):
        def forward(self, inputs):
            return super().forward(inputs) - 0.5

    model = Network(lambda layer, values: (layer[1](hidden := layer[0](values)), layer[2](hidden))[1])
    model.hidden = nn.ModuleList([nn.Linear(32, 32), nn.LeakyReLU(0.1, inplace=True), nn.Identity()])
    model.head = nn.Sequential(ShiftedReLU(), model.head)
    images, labels = torch.rand(2, 1, 4, 4), torch.tensor([0, 2])
    expected = compute_gradient(model, images, labels)
    torch.testing.assert_close(compute_gradient(use_surrogate_relu(model, 0.3), images, labels), expected)
