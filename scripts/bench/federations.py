"""Setting up one of fedbench's runs as the command line would."""

from collections.abc import Iterable

import torch

from fedbench.attacks.base import Attack
from fedbench.attacks.inversion.attack import InversionAttack
from fedbench.attacks.isolation import build_attack
from fedbench.config import build_experiment, compose
from fedbench.federation.rounds import Federation
from fedbench.federation.settings import TrainingConfig
from fedbench.sources.simulation import SimulationSource


def build_federation(overrides: Iterable[str], device: str = "cpu") -> tuple[Federation, Attack]:
    """Return the untrained federation and the attack that `overrides` configure on `device`."""
    experiment = build_experiment(compose([*overrides, f"hardware={'cpu' if device == 'cpu' else 'gpu'}"]))
    assert isinstance(experiment.fl, TrainingConfig)
    source = SimulationSource(experiment, experiment.fl)
    attack, threat_model = build_attack(experiment.attack, source.get_available_knowledge())
    source.attach_attack(attack, threat_model)
    return source.federation, attack


def flatten_weights(federation: Federation) -> torch.Tensor:
    """Return the global parameters of `federation` as one vector."""
    return torch.cat([value.detach().flatten().cpu() for value in federation.model.parameters()])


def prepare_inversion(overrides: Iterable[str], device: str = "cpu") -> tuple[Federation, InversionAttack]:
    """Like `build_federation`, but train, so that the attack has observed its updates."""
    federation, attack = build_federation(overrides, device)
    assert isinstance(attack, InversionAttack)
    return federation.train(), attack
