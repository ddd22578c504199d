"""The interface between a run and the origin of its observations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.threat_model import ThreatModel
from fedbench.evaluation.scorecard import GroundTruth, Scorecard
from fedbench.federation.messages import Observation
from fedbench.reporting.result import Result


class ObservationSource(ABC):
    """A simulated federation, a capture or a deployed model. A run calls the methods once each, in this order."""

    @abstractmethod
    def get_available_knowledge(self) -> Knowledge:
        """Return all that an attack could be told. Its threat model decides what it gets."""

    @abstractmethod
    def attach_attack(self, attack: Attack, threat_model: ThreatModel) -> None:
        """Give `attack` the roles that `threat_model` permits, or raise `IncompatibleOptionsError`."""

    @abstractmethod
    def iter_observations(self) -> Iterator[Observation]:
        """Yield what the attack sees. A simulation trains meanwhile, so the attack can react to each observation."""

    @abstractmethod
    def get_target_model(self) -> Any:
        """Return the final model for `Attack.conclude`. Altering it does not affect the evaluation."""

    @abstractmethod
    def get_ground_truth(self) -> GroundTruth:
        """Return what only the evaluation may see."""

    @abstractmethod
    def build_result(self, card: Scorecard, findings: Any) -> Result:
        """Return the evaluated `card` with what the source itself measured, such as the model's quality."""
