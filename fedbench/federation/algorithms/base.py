"""The interface between the round loop and a federated algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedbench.federation.client import ClientResult, ClientTask, LocalTrainer
from fedbench.federation.local_training import LocalTraining
from fedbench.federation.messages import Update, Weights
from fedbench.federation.server import Server
from fedbench.tasks.base import Examples


class FederatedAlgorithm(ABC):
    """A federated optimization algorithm. Sampling, defenses and aggregation belong to the round loop.

    Attributes:
        local: The clients' batch schedule and step rule.
        is_federated: False if one party trains on all the data, which leaves no client for a defense to protect.
    """

    local: LocalTraining
    is_federated = True

    def assign_data(self, clients: Sequence[Examples]) -> Sequence[Examples]:
        """Return the examples of each training party, given those of the `clients`."""
        return clients

    def build_broadcast(self, server: Server) -> Weights:
        """Return what `server` sends to the cohort: the model's weights, and any other tensors under other names."""
        return server.get_weights()

    @abstractmethod
    def get_client_lr(self, round: int) -> float:
        """Return the clients' learning rate in the 0-based `round`."""

    def train_client(self, trainer: LocalTrainer, task: ClientTask) -> ClientResult:
        """Run `task` with `trainer`.

        Whatever the client keeps between rounds goes in `task.state`, and checkpoints include it. Other tensors for the
        server go in the update's `buffers`: they pass through the defenses and are averaged.
        """
        return trainer.train(task, self.get_client_lr(task.round))

    @abstractmethod
    def build_server_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        """Return the optimizer of the global model's trainable `parameters`."""

    @abstractmethod
    def apply_aggregate(self, server: Server, round: int, aggregate: Update) -> None:
        """Update the global model of `server` with the `aggregate` that the defenses released in `round`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the server-side state other than the model and its optimizer."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore a non-empty `state` from `state_dict`."""


class AlgorithmWrapper(FederatedAlgorithm):
    """Delegates to `base`. A subclass overrides what it changes, and so composes with any server optimizer."""

    def __init__(self, base: FederatedAlgorithm) -> None:
        self.base, self.local, self.is_federated = base, base.local, base.is_federated

    def assign_data(self, clients: Sequence[Examples]) -> Sequence[Examples]:
        return self.base.assign_data(clients)

    def build_broadcast(self, server: Server) -> Weights:
        return self.base.build_broadcast(server)

    def get_client_lr(self, round: int) -> float:
        return self.base.get_client_lr(round)

    def train_client(self, trainer: LocalTrainer, task: ClientTask) -> ClientResult:
        return self.base.train_client(trainer, task)

    def build_server_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return self.base.build_server_optimizer(parameters)

    def apply_aggregate(self, server: Server, round: int, aggregate: Update) -> None:
        self.base.apply_aggregate(server, round, aggregate)

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.base.load_state_dict(state)
