"""The fused executor takes only models for which it is proven equivalent, and any model trains as under autograd."""

import itertools
import random
import time
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import relu
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize

from fedbench.federation.executors.fused import executor
from fedbench.federation.executors.fused.tracing import trace_chain
from fedbench.federation.hooks import Defense
from fedbench.federation.rounds import Federation
from fedbench.tasks.classification import LabelledImages
from tests.helpers import TINY, assert_same_weights, build_toy_federation, set_up_simulation

FEATURE_COUNT = 16
BATCH = torch.zeros(4, 1, 4, 4)
call_count, input_scale = 0, 1.0
state = {"scale": 1.0}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 8), nn.Linear(8, 3)

    def classify(self, images):
        return self.head(relu(self.hidden(images.view(-1, FEATURE_COUNT))))

    def forward(self, images):
        return self.classify(images)


class CountsInGlobal(Network):
    def forward(self, images):
        global call_count
        call_count += 1
        return self.classify(images * (1 if call_count < 6 else -1))


class CountsInClass(Network):
    count = 0

    def forward(self, images):
        type(self).count += 1
        return self.classify(images)


class CountsInDefault(Network):
    def forward(self, images, calls=[]):  # noqa: B006
        calls += [1]
        return self.classify(images)


class ReadsDictionary(Network):
    def forward(self, images):
        return self.classify(images * state["scale"])


class ReadsClock(Network):
    def forward(self, images):
        return self.classify(images if time.time() > 0 else -images)


class ReadsPrivateGenerator(Network):
    generator = random.Random(0)

    def forward(self, images):
        return self.classify(images if self.generator.random() < 2 else -images)


class ReadsTorchSeed(Network):
    def forward(self, images):
        return self.classify(images if torch.initial_seed() >= 0 else -images)


class ReadsProperty(Network):
    scale = property(lambda self: state["scale"])

    def forward(self, images):
        return self.classify(images * self.scale)


class OverridesTrain(Network):
    def train(self, mode=True):
        return super().train(mode)


class OverridesCall(Network):
    def __call__(self, images):
        return self.classify(images * state["scale"])


class ScaledLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs * state["scale"])


class ReadsGlobal(Network):
    def forward(self, images):
        return self.classify(images * input_scale)


class ReadsAttribute(Network):
    scale = 1.0

    def forward(self, images):
        return self.classify(images * self.scale)


class ReadsBuffer(ReadsAttribute):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(())


class BranchesOnMode(Network):
    def forward(self, images):
        return self.classify(images * 2 if self.training else images)


class BranchesOnBatchSize(Network):
    def forward(self, images):
        return self.classify(images * (-1 if len(images) == 3 else 1))


class Tutorial(nn.Module):
    """The idioms of ordinary classifiers."""

    def __init__(self, activation=functional.relu):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3, padding="same"), nn.ReLU(), nn.Dropout(0))
        self.layers, self.activation = nn.ModuleList([nn.Linear(16, 8), nn.Linear(8, 3)]), activation

    def count_features(self, maps):
        count = 1
        for size in maps.size()[1:]:
            count *= size
        return count

    def forward(self, images):
        if images.dim() != 4:
            raise ValueError("images must be a batch")
        maps = nn.functional.max_pool2d(self.features(images), kernel_size=2)
        values = torch.flatten(maps.reshape(maps.shape[0], self.count_features(maps)), 1)
        for index, layer in enumerate(self.layers):
            values = layer(self.activation(values) if index else values)
        return values


def build_with_closure():
    counter = itertools.count()

    class CountsInClosure(Network):
        def forward(self, images):
            return self.classify(images if next(counter) < 100 else -images)

    return CountsInClosure()


@pytest.fixture
def stack_sizes(monkeypatch):
    """The number of clients in each stack that the fused executor trains."""
    sizes, train_stack = [], executor.train_stack
    monkeypatch.setattr(executor, "train_stack", lambda *args: sizes.append(len(args[2])) or train_stack(*args))
    return sizes


def assert_trains_as_autograd(build_model, **settings):
    federations = []
    for fused in (True, False):
        globals().update(call_count=0, input_scale=1.0)
        federations.append(
            build_toy_federation([7] * 3, model=build_model, rounds=3, batch_size=4, fused=fused, **settings)
        )
        federations[-1].train()
    assert_same_weights(*federations, atol=1e-6)


@pytest.mark.parametrize("build_model", [Network, Tutorial, ReadsGlobal, ReadsAttribute, ReadsBuffer, BranchesOnMode])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_ordinary_models_are_fused(build_model, mode, stack_sizes):
    assert_trains_as_autograd(build_model, mode=mode)
    assert sum(stack_sizes) == 9


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "mgan_cnn", "lenet"])
def test_built_in_models_have_a_chain(name):
    population, federation, _ = set_up_simulation(f"attack=none model={name}", TINY)
    assert trace_chain(federation.model, torch.zeros(3, *population.shape))


@pytest.mark.parametrize("build_model", [CountsInGlobal, BranchesOnBatchSize])
def test_a_forward_pass_that_changes_between_calls_trains_as_under_autograd(build_model):
    assert_trains_as_autograd(build_model)


@pytest.mark.parametrize(
    "build_model",
    [
        *(CountsInGlobal, CountsInClass, CountsInDefault, build_with_closure, OverridesTrain, OverridesCall),
        *(ReadsDictionary, ReadsClock, ReadsPrivateGenerator, ReadsTorchSeed, ReadsProperty),
    ],
)
def test_unproven_code_has_no_chain(build_model):
    assert trace_chain(build_model(), BATCH) is None


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.hidden.register_forward_hook(lambda *_: None),
        lambda model: model.register_forward_pre_hook(lambda *_: None),
        lambda model: model.hidden.weight.register_hook(torch.neg),
        lambda model: model.hidden.weight.register_post_accumulate_grad_hook(lambda _: None),
        lambda model: parametrize.register_parametrization(model.hidden, "weight", nn.Identity()),
        lambda model: setattr(model.hidden, "forward", MethodType(nn.Linear.forward, model.hidden)),
        lambda model: setattr(model, "hidden", ScaledLinear(16, 8)),
        lambda model: setattr(model.head.bias, "data", model.hidden.bias.data[:3]),
    ],
)
def test_a_modified_model_has_no_chain(modify):
    model = Network()
    assert trace_chain(model, BATCH)
    modify(model)
    assert trace_chain(model, BATCH) is None


def test_global_hooks_and_patched_torch_code_prevent_a_chain(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Linear(16, 3))
    with register_module_forward_hook(lambda *_: None):
        assert trace_chain(model, BATCH) is None
    for owner, name in ((functional, "relu"), (nn.ReLU, "forward")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *args, **_: torch.relu(args[-1]))
            assert trace_chain(model, BATCH) is None
    assert trace_chain(model, BATCH)


@pytest.mark.parametrize(
    ("build_model", "modify"),
    [
        (ReadsGlobal, lambda model: globals().update(input_scale=input_scale * -0.9)),
        (ReadsAttribute, lambda model: setattr(model, "scale", model.scale * -0.9)),
        (ReadsBuffer, lambda model: model.scale.data.mul_(-0.9)),
        (Network, lambda model: model.hidden.requires_grad_(False)),
        (Network, lambda model: model.hidden.weight.register_hook(torch.neg)),
    ],
)
def test_a_defense_that_modifies_the_model_affects_the_next_client(build_model, modify):
    class ModelModifyingDefense(Defense):
        def transform(self, update, model, data):
            modify(model)
            return update

    assert_trains_as_autograd(build_model, defenses=[lambda _: ModelModifyingDefense()])


def test_a_transform_set_on_the_instance_applies_in_a_large_cohort():
    defense, senders = Defense(), []
    defense.transform = lambda update, *_: senders.append(update.sender) or update
    build_toy_federation([2] * 40, model=Network, defenses=[lambda _: defense]).train()
    assert senders == list(range(40))


def test_a_data_subclass_or_a_replaced_loss_is_not_fused(stack_sizes):
    class AugmentedImages(LabelledImages):
        def to(self, device):
            return self

    augmented, replaced = build_toy_federation([4], model=Network), build_toy_federation([4], model=Network)
    augmented.set_client_data([AugmentedImages(**vars(augmented.clients[0]))])
    augmented.train()
    replaced.scenario.task.loss = lambda model, batch: model(batch.images).square().mean()
    Federation(replaced.scenario, replaced.fabric).train()
    assert not stack_sizes
