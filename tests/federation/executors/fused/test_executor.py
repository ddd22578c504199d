import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from lightning import Fabric
from torch import nn
from torch.nn import functional

from fedbench._internal.random_streams import Streams
from fedbench.federation.client import Client, ClientTask, LocalTrainer
from fedbench.federation.executors.base import SequentialExecutor
from fedbench.federation.executors.fused import executor
from fedbench.federation.executors.fused.stack import build_layers
from fedbench.federation.executors.fused.tracing import trace_chain
from fedbench.federation.local_training import LocalTraining
from fedbench.federation.messages import clone_weights
from fedbench.federation.settings import TrainingConfig
from fedbench.models.classifiers import build_lenet
from fedbench.models.normalization import NormalizedModel
from fedbench.tasks.classification import Classification, LabelledImages
from tests.helpers import RecordingAdversary, assert_same_weights, build_toy_federation, set_up_simulation

STEP_OPTIONS = [{}, {"momentum": 0.9}, {"weight_decay": 0.1}, {"optimizer": "adamw", "lr": 0.001}, {"warm_up": 3}]


def build_random_model(rng, shape):
    def draw_activation():
        return rng.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.Tanh(), nn.Identity()])

    model, channels = nn.Sequential(), shape[0]
    for _ in range(rng.randint(0, 2)):
        kernel, width = (rng.choice([1, 3, 5]), rng.choice([2, 3, 5])), rng.choice([3, 24, 40])
        stride, padding = rng.choice([1, 1, 1, 2, (1, 2)]), (rng.randint(1, 2), 2)
        model.extend([nn.Conv2d(channels, width, kernel, stride, padding, bias=rng.random() < 0.8), draw_activation()])
        model.append(rng.choice([nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)]))
        channels = width
    model.append(nn.Flatten())
    try:
        features = model(torch.zeros(1, *shape)).shape[1]
    except RuntimeError:  # the feature maps became smaller than a kernel
        reject()
    for width in rng.sample([7, 60, 90], rng.randint(0, 2)):
        model.extend([nn.Linear(features, width), draw_activation()])
        features = width
    return NormalizedModel(model.append(nn.Linear(features, 5)), [0.4], [0.3]).double()


def build_tasks(model, shape, sizes):
    weights = clone_weights(model.state_dict())
    client_data = (LabelledImages(torch.rand(size, *shape).double(), torch.randint(5, [size])) for size in sizes)
    return [ClientTask(0, client, data, weights, Streams(0)) for client, data in enumerate(client_data)]


def assert_matches_sequential(model, tasks, **options):
    algorithm = TrainingConfig(**{"rounds": 1, "lr": 0.05} | options).build_algorithm()
    trainer = LocalTrainer(Client(model, Classification(), algorithm.local), Fabric(accelerator="cpu"))
    fused, sequential = executor.FusedExecutor(trainer), SequentialExecutor(trainer)
    for merged in (False, True):
        pairs = zip(
            *(list(runner.run_clients(algorithm, tasks, merged)) for runner in (fused, sequential)), strict=True
        )
        for (actual, actual_losses), (expected, expected_losses) in pairs:
            torch.testing.assert_close(actual.delta, expected.delta, rtol=1e-6, atol=1e-9)
            assert list(actual.delta) == list(expected.delta)
            assert replace(actual, delta={}) == replace(expected, delta={})
            assert sorted(actual_losses) == pytest.approx(sorted(expected_losses))


@pytest.mark.parametrize("step_options", STEP_OPTIONS)
@settings(derandomize=True, deadline=None, max_examples=10)
@given(rng=st.randoms(use_true_random=True), shuffle=st.booleans())
@patch.dict(executor.MAX_COPY_OVERHEAD, cpu=10**9)
def test_random_chains_match_the_sequential_executor(step_options, rng, shuffle):
    torch.manual_seed(rng.getrandbits(32))
    shape = (rng.choice([1, 3, 9]), rng.randint(11, 14), rng.randint(8, 11))
    model = build_random_model(rng, shape)
    tasks = build_tasks(model, shape, rng.choices([1, 7, 8, 9, 12], k=5))
    assert trace_chain(model, tasks[0].data.images)
    local = {"batch_size": rng.choice([None, 3, 8]), "local_epochs": rng.randint(1, 2), "shuffle": shuffle}
    assert_matches_sequential(model, tasks, **local | step_options)


@pytest.mark.parametrize(("name", "form"), [("small_cnn", "SpectralConvolution"), ("mlp", "FactoredDense")])
def test_built_in_models_use_the_faster_layer_forms_and_match_the_sequential_executor(name, form):
    population, federation, _ = set_up_simulation(f"attack=none model={name}")
    model, local = federation.model.double(), LocalTraining(lr=0.05, batch_size=10)
    tasks = build_tasks(model, population.shape, [25, 22, 30, 11])  # the last ends on a batch of one
    layers = build_layers(trace_chain(model, tasks[0].data.images), local, 30)
    assert form in {type(layer).__name__ for layer in layers}
    assert_matches_sequential(model, tasks, batch_size=10)


class FunctionalModel(nn.Module):
    def __init__(self, transform=lambda model, values: values):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv2d(1, 4, 3, padding="same"), nn.Linear(64, 64), nn.Linear(64, 5)
        self.transform = transform

    def forward(self, images):
        maps = functional.max_pool2d(functional.relu(self.conv(images)), 2)
        return self.head(self.transform(self, self.hidden(maps.view(maps.size(0), -1)).relu()))


class GradientReversal(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.view(len(values), -1))
    backward = staticmethod(lambda context, grad: -grad)


@pytest.mark.parametrize("build", [FunctionalModel, lambda: build_lenet((1, 8, 8), 5)])
def test_functional_and_module_layers_are_traced(build):
    model = build().double()
    tasks = build_tasks(model, (1, 8, 8), [4, 4])
    assert trace_chain(model, tasks[0].data.images)
    assert_matches_sequential(model, tasks, batch_size=2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, values: values + model.hidden(values),
        lambda model, values: model.hidden(values),
        lambda model, values: values - values.mean(0),
        lambda model, values: values.tanh(),
        lambda model, values: functional.dropout(values),
        lambda model, values: GradientReversal.apply(values),
        lambda model, values: values if values.sum() > 0 else -values,
        lambda model, values: values.detach(),
        lambda model, values: values.flip(1) if random.random() < 1e-9 else values,
        lambda model, values: values.flip(1) if len(values) > 3 else values,
        lambda model, values: values.reshape(shape=values.shape),
        lambda model, values: setattr(model, "calls", getattr(model, "calls", 0) + 1) or values,
    ],
)
def test_unsupported_operations_have_no_chain(transform):
    assert trace_chain(FunctionalModel(transform), torch.zeros(4, 1, 8, 8)) is None


def test_frozen_layers_and_backward_hooks_have_no_chain():
    frozen, hooked = FunctionalModel(), FunctionalModel()
    frozen.conv.requires_grad_(False)
    hooked.hidden.register_full_backward_hook(lambda layer, at_input, at_output: (-at_input[0],))
    assert [trace_chain(model, torch.zeros(1, 1, 8, 8)) for model in (frozen, hooked)] == [None] * 2


@pytest.mark.parametrize("labels", [torch.tensor([1, -100, 3]), torch.full((3, 5), 0.2, dtype=torch.float64)])
def test_ignored_and_soft_labels_match_the_sequential_executor(labels):
    model = FunctionalModel().double()
    (task,) = build_tasks(model, (1, 8, 8), [3])
    assert_matches_sequential(model, [replace(task, data=replace(task.data, labels=labels))])


def test_stacks_keep_the_order_and_never_mix_weights(monkeypatch):
    model = FunctionalModel().double()
    tasks = build_tasks(model, (1, 8, 8), [4, 4, 4, 4, 90, 4])
    tasks[1] = replace(tasks[1], weights={name: -value for name, value in tasks[1].weights.items()})
    monkeypatch.setattr(executor, "MAX_CLIENT_ELEMENTS", 50_000)
    groups = executor.plan_stacks(trace_chain(model, tasks[0].data.images), LocalTraining(lr=0.1), tasks)
    shapes = [([task.client for task in group], is_stack) for group, is_stack in groups]
    assert shapes == [([0], True), ([1], True), ([2, 3], True), ([4], False), ([5], True)]
    assert_matches_sequential(model, tasks)


def test_a_merged_cohort_equals_the_mean_of_its_updates():
    def train_federation(adversary):
        def build_model():
            return nn.Sequential(nn.Flatten(), nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 3))

        return build_toy_federation(
            [3, 4, 9] * 14, model=build_model, adversary=adversary, rounds=3, batch_size=2
        ).train()

    merged, watched = train_federation(None), train_federation(RecordingAdversary())
    assert_same_weights(merged, watched, atol=1e-6)
    assert merged.aggregator.bytes_sent == watched.aggregator.bytes_sent
    assert merged.history[-1] == pytest.approx(watched.history[-1])
