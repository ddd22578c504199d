"""Building an attack so that it gets only what its threat model declares."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor, nn

from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.threat_model import ThreatModel
from fedbench.errors import UserError
from fedbench.federation.hooks import Adversary, Route
from fedbench.federation.messages import Observation, Weights
from fedbench.tasks.base import Examples

MAX_COPIED_FROZEN_BYTES = 2**30  # a larger frozen base model is shared, since two copies may not fit in memory


def build_attack(option: Callable[[Knowledge], Attack], available: Knowledge) -> tuple[Attack, ThreatModel]:
    """Return the attack that the config's `option` builds, and its threat model.

    Args:
        option: The instantiated `attack` option. It, or the target of a `_partial_`, may have a `threat_model`.
        available: All that the source could tell an attack.
    """
    declared = getattr(getattr(option, "func", option), "threat_model", None)
    knowledge = (declared or ThreatModel()).build_knowledge(available)
    with suppress(OSError):  # the cache may be read-only
        knowledge.cache.mkdir(parents=True, exist_ok=True)
    public, target_samples = map(_copy_views, (knowledge.public, knowledge.target_samples))
    attack = option(replace(knowledge, public=public, target_samples=target_samples))
    roles = {
        "observes_updates": _overrides_hook(attack, "watches") or attack.takes_captures,
        "routes_models": _overrides_hook(attack, "route"),
        "controls_clients": bool(attack.controls),
    }
    threat_model = declared or ThreatModel(adversary="an undeclared attacker", **roles)
    for capability, is_used in (roles | {"supplies_data": attack.poisons}).items():
        if is_used and capability not in threat_model.capabilities:
            raise UserError(
                f"The attack {type(attack).__name__} uses access that it does not declare. Give the class or function "
                f"that its _target_ names the attribute threat_model = fedbench.ThreatModel({capability}=True, ...)."
            )
    return attack, replace(threat_model, knows_defense=bool(knowledge.defenses))


def copy_model(model: nn.Module) -> nn.Module:
    """Return a copy of `model` for an attack to query and alter."""
    frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    is_too_large = sum(parameter.nbytes for parameter in frozen.values()) > MAX_COPIED_FROZEN_BYTES
    return copy.deepcopy(model, frozen if is_too_large else None)


class RestrictedAdversary(Adversary):
    """The round loop's view of `attack`. It forwards only the hooks that `threat_model` permits."""

    def __init__(self, attack: Attack, threat_model: ThreatModel) -> None:
        self._attack, self._threat_model = attack, threat_model

    @property
    def controls(self) -> frozenset[int]:  # type: ignore[override]
        return self._attack.controls if self._threat_model.controls_clients else frozenset()

    @property
    def interferes(self) -> bool:  # type: ignore[override]
        return self._attack.interferes or self._threat_model.routes_models or bool(self.controls)

    def local_data(self, round: int, client: int, weights: Weights, data: Any) -> Examples:
        return self._attack.local_data(round, client, weights, _copy_views(data))

    def route(self, round: int, cohort: Sequence[int], weights: Weights) -> list[Route]:
        return (self._attack if self._threat_model.routes_models else Adversary()).route(round, cohort, weights)

    def watches(self, round: int) -> bool:
        return self._threat_model.observes_updates and self._attack.watches(round)

    def observe(self, observation: Observation) -> None:
        self._attack.observe(observation)

    def state_dict(self) -> dict[str, Any]:
        return self._attack.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attack.load_state_dict(state)


def _overrides_hook(attack: Attack, hook: str) -> bool:
    return hook in vars(attack) or getattr(type(attack), hook) is not getattr(Adversary, hook)


def _copy_views(value: Any) -> Any:
    """Copy each tensor in `value` that is a view of a larger storage, which may hold other parties' data."""
    if isinstance(value, Tensor):
        return value.clone() if value.untyped_storage().nbytes() > value.nbytes else value
    if type(value) in (list, tuple):
        return type(value)(map(_copy_views, value))
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value) if field.init]
        return replace(value, **{name: _copy_views(getattr(value, name)) for name in names})
    return value
