"""FedAvg and its variants."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbench.federation.algorithms.base import AlgorithmWrapper, FederatedAlgorithm
from fedbench.federation.local_training import LocalTraining
from fedbench.federation.messages import Update
from fedbench.federation.server import Server
from fedbench.tasks.base import Examples


@dataclass(frozen=True)
class LearningRateSchedule:
    """A linear increase over `warmup_rounds`, then a linear decay to zero at `decay_end`, unless that is None."""

    warmup_rounds: int = 0
    decay_end: int | None = None

    def get_factor(self, round: int) -> float:
        """Return the multiplier of the learning rate in the 0-based `round`."""
        warmup = (round + 1) / (self.warmup_rounds + 1)
        decay = 1 if self.decay_end is None else (self.decay_end - round) / max(self.decay_end - self.warmup_rounds, 1)
        return min(warmup, decay, 1)


CONSTANT_SCHEDULE = LearningRateSchedule()


class FedAvg(FederatedAlgorithm):
    """Federated averaging. With one full-batch step per round, it is FedSGD.

    Args:
        local: The clients' batch schedule and step rule.
        server_lr: The server's learning rate on the mean update.
        schedule: The schedule of the clients' learning rate.
    """

    def __init__(
        self, local: LocalTraining, server_lr: float = 1.0, schedule: LearningRateSchedule = CONSTANT_SCHEDULE
    ) -> None:
        self.local, self.server_lr, self.schedule = local, server_lr, schedule

    def get_client_lr(self, round: int) -> float:
        return self.local.lr * self.schedule.get_factor(round)

    def build_server_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.server_lr)

    def apply_aggregate(self, server: Server, round: int, aggregate: Update) -> None:
        server.apply_update(aggregate, self.server_lr)


class FedAdam(FedAvg):
    """FedAvg with Adam on the server. `schedule` scales `server_lr`, as Adam cancels a scaling of the clients' rate."""

    def get_client_lr(self, round: int) -> float:
        return self.local.lr

    def build_server_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        # The usual FedAdam constants; a large epsilon keeps near-zero updates from becoming full steps.
        return torch.optim.Adam(parameters, self.server_lr, betas=(0.9, 0.99), eps=1e-3)

    def apply_aggregate(self, server: Server, round: int, aggregate: Update) -> None:
        server.apply_update(aggregate, self.server_lr * self.schedule.get_factor(round))


class FedProx(AlgorithmWrapper):
    """Adds the penalty `mu / 2 * |weights - received weights|^2` to the clients' loss in `base`."""

    def __init__(self, base: FederatedAlgorithm, mu: float) -> None:
        super().__init__(base)
        self.local = replace(base.local, proximal=mu)


class CentralTraining(AlgorithmWrapper):
    """Runs `base` with a single party, which holds all the data and keeps its optimizer's state between rounds."""

    def __init__(self, base: FederatedAlgorithm) -> None:
        super().__init__(base)
        self.local, self.is_federated = replace(base.local, keeps_optimizer_state=True), False

    def assign_data(self, clients: Sequence[Examples]) -> Sequence[Examples]:
        return [clients[0].join(clients)]


def has_standard_clients(algorithm: FederatedAlgorithm) -> bool:
    """Return whether the clients of `algorithm` are known to be stateless and to do only what its `local` describes.

    This is the allow-list of the fast paths. It excludes subclasses, and instances with a replaced method.
    """
    if any(map(callable, vars(algorithm).values())):
        return False
    if type(algorithm) is FedProx:
        return has_standard_clients(algorithm.base)
    return type(algorithm) in (FedAvg, FedAdam)
