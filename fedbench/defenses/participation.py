"""Dynamic participation: the protected client joins only some rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedbench.federation.hooks import Defense, Deployment


@dataclass(eq=False)
class IntermittentParticipation(Defense):
    """Removes the protected client from some of the cohorts for which it is sampled.

    Attributes:
        deployment: Provides the protected client's index and the random streams.
        probability: The probability of joining a round while enrolled.
        joins_after: The number of rounds before the client enrolls.
        leaves_after: The number of rounds after which it leaves. None if it never does.
    """

    deployment: Deployment
    probability: float
    joins_after: int
    leaves_after: int | None

    def admit(self, round: int, cohort: Sequence[int]) -> Sequence[int]:
        is_enrolled = self.joins_after <= round and (self.leaves_after is None or round < self.leaves_after)
        if is_enrolled and self.deployment.streams.numpy(round).random() < self.probability:
            return cohort
        return [client for client in cohort if client != self.deployment.protected]
