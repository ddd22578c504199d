"""What an attack is given, and what it must provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import Fabric
from torch import nn

from fedbench._internal.checkpoints import NO_CHECKPOINTS, Checkpoints
from fedbench._internal.random_streams import Streams
from fedbench.attacks.findings import Findings
from fedbench.attacks.scope import UNDECLARED, DefenseDescription, Scope
from fedbench.errors import IncompatibleOptionsError
from fedbench.federation.hooks import Adversary, Defense, Deployment
from fedbench.federation.messages import Observation, Update
from fedbench.federation.settings import TrainingConfig
from fedbench.tasks.base import Examples, Task


@dataclass(frozen=True)
class Knowledge[E: Examples]:
    """What an attack is told before training starts. Its `ThreatModel` decides which parts are filled in.

    Attributes:
        public: The auxiliary data, which no client holds.
        classes: The number of model outputs.
        build_model: Returns a newly initialized model of the federation's architecture.
        task: The learning problem.
        recipe: The training config, which every party knows.
        victim: The index of the target client, or None if updates are anonymous.
        sees_updates: False if the aggregation reveals only the mean update.
        streams: The attack's own random streams.
        fabric: The Lightning Fabric, which gives the device.
        cache: A cache directory that only attacks with the same access to data share.
        defenses: The configured defenses, to train shadow models with. Empty without `knows_defense`.
        target_samples: Samples of the people in question. None without `has_target_samples`.
        checkpoints: Where long work in `conclude` can save its progress.
    """

    public: E
    classes: int
    build_model: Callable[[], nn.Module]
    task: Task
    recipe: TrainingConfig
    victim: int | None
    sees_updates: bool
    streams: Streams
    fabric: Fabric
    cache: Path
    defenses: Sequence[Callable[[Deployment], Defense]] = ()
    target_samples: Any = None
    checkpoints: Checkpoints = NO_CHECKPOINTS

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.public.shape

    def new_model(self) -> nn.Module:
        """Return a newly initialized model on the device."""
        return self.build_model().to(self.fabric.device)

    def require_senders(self) -> None:
        """Raise `IncompatibleOptionsError` if updates are anonymous."""
        if self.sees_updates and self.victim is None:
            raise IncompatibleOptionsError(
                "With fl.anonymous=true updates have no sender. Use attack=mgan_ai_anonymous."
            )

    def require_plain_sgd(self) -> None:
        """Raise `IncompatibleOptionsError` unless clients train by SGD at a constant learning rate."""
        if not self.recipe.is_plain_sgd:
            raise IncompatibleOptionsError(
                "This attack replays local training, so it needs fl.optimizer=sgd at a constant rate, "
                "without fl.weight_decay, fl.max_grad_norm, fl.warm_up or fl.central."
            )

    def may_be_victims(self, update: Update, observation: Observation) -> bool:
        """Return whether `update`, from `observation`, is the victim's or a mean that may include the victim's."""
        if self.sees_updates:
            return update.sender == self.victim
        return observation.answered is None or self.victim in observation.answered


class Attack(Adversary):
    """The base of every attack. Override `conclude`, and the `Adversary` hooks of the roles that the attack plays.

    Set the class attribute `threat_model` to a `ThreatModel` to declare its access.

    Attributes:
        knowledge: What the attack was told.
        takes_captures: Whether a single `Observation` is all that it needs.
        only_queries: Whether it has no role in training, so that a cached federation can serve.
        poisons: Whether `poison` is called. This needs `ThreatModel(supplies_data=True)`.
    """

    takes_captures = False
    only_queries = False
    poisons = False

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge

    def poison(self, clients: Sequence[Any]) -> Sequence[Examples]:
        """Return the data that each client trains on instead of its clean data in `clients`."""
        return clients

    def declare_scope(self, defenses: Sequence[DefenseDescription]) -> Scope:
        """Return which kind of leak this attack's failure excludes under `defenses`, or why it excludes none."""
        return UNDECLARED

    def conclude(self, model: nn.Module) -> Findings:
        """Return the attack's findings after training. `model` is a copy of the final model."""
        return Findings()
