"""What an attack may see and do. This module imports nothing heavy, so config schemas can declare a threat model."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedbench.attacks.base import Knowledge

CAPABILITY_DESCRIPTIONS = {
    "observes_updates": "sees what the server receives",
    "routes_models": "chooses which model each client gets",
    "controls_clients": "reads and replaces the data of the clients that it controls",
    "supplies_data": "reads and replaces every client's data before training",
    "knows_defense": "knows the defense's parameters",
    "has_target_samples": "has samples of the people in question",
}


@dataclass(frozen=True, kw_only=True)
class ThreatModel:
    """The access that an attack declares, as the `threat_model` attribute of what its `_target_` names.

    Every attack gets the public data, the architecture, the training config and a copy of the final model. An attack
    without a declaration also gets the roles whose hooks it overrides, except for `poison`.

    Attributes:
        adversary: Who attacks, as a noun phrase for the report.
        observes_updates: It may use `watches`, `observe` and `takes_captures`.
        routes_models: It may use `route`.
        controls_clients: It may use `controls` and `local_data`.
        supplies_data: It may use `poisons` and `poison`, which gets every client's clean data.
        knows_defense: It gets `Knowledge.defenses`, but never their random streams.
        has_target_samples: It gets `Knowledge.target_samples`.
    """

    adversary: str = "an attacker"
    observes_updates: bool = False
    routes_models: bool = False
    controls_clients: bool = False
    supplies_data: bool = False
    knows_defense: bool = False
    has_target_samples: bool = False

    @property
    def capabilities(self) -> list[str]:
        """The names of the flags that are set."""
        return [field.name for field in fields(self) if getattr(self, field.name) is True]

    def describe(self) -> str:
        """Return the threat model as a sentence."""
        abilities = [*(CAPABILITY_DESCRIPTIONS[name] for name in self.capabilities), "queries the final model"]
        return f"{self.adversary[:1].upper()}{self.adversary[1:]} that {'; '.join(abilities)}."

    def build_knowledge(self, available: Knowledge) -> Knowledge:
        """Return the part of `available`, all that a source could tell an attack, that this threat model grants."""
        # What an attack derives from private data is cached apart from what attacks without that access can read.
        private_inputs = [
            name for name in ("controls_clients", "supplies_data", "has_target_samples") if getattr(self, name)
        ]
        return replace(
            available,
            cache=available.cache / "attacks" / ("-".join(private_inputs) or "public"),
            checkpoints=available.checkpoints.open_subdirectory("attack"),
            defenses=available.defenses if self.knows_defense else (),
            target_samples=available.target_samples if self.has_target_samples else None,
        )


PASSIVE_SERVER = ThreatModel(adversary="an honest-but-curious server", observes_updates=True)
