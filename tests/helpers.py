import csv
import io
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning import Fabric
from omegaconf import OmegaConf
from torch import nn

from fedbench._internal.overrides import quote_override
from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Knowledge
from fedbench.attacks.inversion.case import Case
from fedbench.attacks.isolation import build_attack
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.config import build_experiment, compose
from fedbench.data.images.mnist import read_mnist_5k
from fedbench.federation.client import Client, ClientTask, LocalTrainer
from fedbench.federation.hooks import Adversary
from fedbench.federation.messages import clone_weights
from fedbench.federation.rounds import Federation
from fedbench.federation.scenario import Scenario
from fedbench.federation.settings import TrainingConfig
from fedbench.sources.simulation import SimulationSource
from fedbench.tasks.classification import Classification, LabelledImages

TINY = "fl.clients=4 fl.rounds=3 dataset.samples_per_client=12 dataset.public_samples=60 hardware=cpu"
TINY_TEXT = "experiment=smoke_badnets fl.clients=2 fl.rounds=1 dataset.samples_per_client=8 dataset.test_samples=4"
TINY_GAN = "attack.solver.steps=5 attack.solver.steps_for_others=2 attack.gan.steps=5 attack.gan.warm_up=1"
TINY_LINKING = (
    "attack.linking.every=1 attack.linking.siamese.steps=3 attack.linking.siamese.solver_steps=2 "
    "attack.linking.siamese.shadow_rounds=2 attack.linking.siamese.shadow_clients=2"
)


class RecordingAdversary(Adversary):
    def __init__(self):
        self.observations = []

    def watches(self, round):
        return True

    def observe(self, observation):
        self.observations.append(observation)


def run_command(*command, directory, **environment):
    return subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)


def run_fedbench(*arguments, directory, **environment):
    return run_command(sys.executable, "-m", "fedbench", *arguments, directory=directory, **environment)


def read_summary(sweep):
    with (sweep / "summary.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def build_test_experiment(*overrides):
    """Composing takes a third of a second, so each choice of options is composed once and values are set on a copy."""
    overrides = " ".join(overrides).split()
    assignments = [override for override in overrides if re.match(r"(seed|cache_dir|\w+(\.\w+)+)=", override)]
    config = OmegaConf.create(_compose_options(*(override for override in overrides if override not in assignments)))
    OmegaConf.set_struct(config, True)
    for assignment in OverridesParser.create().parse_overrides(list(map(quote_override, assignments))):
        OmegaConf.update(config, assignment.key_or_group, assignment.value())
    return build_experiment(config)


@cache
def _compose_options(*overrides):
    return OmegaConf.to_container(compose(overrides))


def set_up_simulation(*overrides):
    """The population, the untrained federation and the attack of a config."""
    built = build_test_experiment(*overrides)
    source = SimulationSource(built, built.fl)
    attack, threat_model = build_attack(built.attack, source.get_available_knowledge())
    source.attach_attack(attack, threat_model)
    return source.population, source.federation, attack


def record_observations(*overrides):
    """The population, what its attacker knows, and every round's observation."""
    population, federation, attack = set_up_simulation(*overrides)
    federation.adversary = recorder = RecordingAdversary()
    federation.train()
    return population, attack.knowledge, recorder.observations


def generate_noise_images(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return LabelledImages(
        torch.rand(count, 1, 4, 4, generator=generator), torch.randint(3, [count], generator=generator)
    )


def build_toy_model():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))


def build_toy_federation(sizes=(4, 12, 8, 6), *, adversary=None, defenses=(), model=build_toy_model, **recipe):
    clients = [generate_noise_images(size, seed) for seed, size in enumerate(sizes)]
    recipe = TrainingConfig(**{"rounds": 1, "lr": 0.1, "clients": len(sizes)} | recipe)
    scenario = Scenario(clients, model, Classification(), recipe, Streams(0), generate_noise_images(10, 99), defenses)
    return Federation(scenario, Fabric(accelerator="cpu"), adversary)


def assert_same_weights(left, right, atol=0.0):
    torch.testing.assert_close(left.model.state_dict(), right.model.state_dict(), rtol=0, atol=atol)


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def build_small_cnn(classes=10):
    """Two pooled convolutions and a hidden dense layer, for 1 x 28 x 28 digits."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, classes)),
    )


@cache
def load_digits():
    """Public and private digits."""
    train, test = read_mnist_5k()
    return train[::10], test[::37]


def build_inversion_case(build, data, defend=lambda gradient: gradient, **recipe):
    """What the attack makes of the update that a real client sends after training on `data`."""
    recipe, fabric = TrainingConfig(**{"rounds": 1, "lr": 0.05, "mode": "eval"} | recipe), Fabric(accelerator="cpu")
    torch.manual_seed(0)
    model = build()
    weights, travel = clone_weights(model.state_dict()), recipe.get_effective_step_size(len(data))
    trainer = LocalTrainer(Client(model, Classification(), recipe.build_algorithm().local), fabric)
    update, _ = trainer.train(ClientTask(0, 0, data, weights, Streams(0)), recipe.lr)
    defended = defend({name: delta / -travel for name, delta in update.delta.items()})
    update = replace(update, delta={name: value * -travel for name, value in defended.items()})
    knowledge = Knowledge(load_digits()[0], 10, build, Classification(), recipe, 0, True, Streams(0), fabric, Path())
    return Case(ObservedUpdate(weights, update), knowledge, max_images=32)
