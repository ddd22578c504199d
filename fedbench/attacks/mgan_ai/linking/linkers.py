"""Assigning each round's updates to chains, one per presumed client, by descriptors that are stable across rounds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from fedbench.attacks.base import Knowledge
from fedbench.attacks.label_inference import estimate_class_shares
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.federation.hooks import Stateful

# Returns an update's descriptor: a unit vector, or the orthonormal rows of a subspace.
type DescriptorFunction = Callable[[ObservedUpdate], Tensor]


def describe_raw_update(observed: ObservedUpdate) -> Tensor:
    """Return the direction of the `observed` update."""
    return normalize(torch.cat([delta.flatten() for delta in observed.update.delta.values()]), dim=0)


def describe_labels(observed: ObservedUpdate, knowledge: Knowledge) -> Tensor:
    """Return the normalized class proportions that `knowledge` lets the attacker infer from `observed`."""
    return normalize(estimate_class_shares(observed, knowledge), dim=0)


def describe_row_space(observed: ObservedUpdate, layer_name: str | None) -> Tensor:
    """Return the row space of the dense layer `layer_name` in `observed`, or the raw descriptor if that is None.

    An update's direction changes with the model's errors, but its rows are always linear combinations of the same
    images' features.
    """
    if layer_name is None:
        return describe_raw_update(observed)
    delta = observed.update.delta[f"{layer_name}.weight"]
    rank = max(min(observed.update.samples, min(delta.shape) // 2), 1)
    return torch.linalg.svd(delta.T, full_matrices=False)[0][:, :rank].T.contiguous()


def _compute_similarity(left: Tensor, right: Tensor) -> float:
    """Return the cosine of two unit vectors, or the overlap of two subspaces."""
    if left.ndim == 1:
        return (left @ right).item()
    return (left @ right.T).square().sum().item() / max(len(left), len(right))


class Linker(Stateful, ABC):
    """Keeps each chain's latest `queue_length` descriptors, which `describe` computes."""

    def __init__(self, describe: DescriptorFunction, queue_length: int) -> None:
        self.describe, self.queue_length = describe, queue_length
        self.queues: list[list[Tensor]] = []

    def link_updates(self, updates: Sequence[ObservedUpdate]) -> list[int]:
        """Add one round's `updates` to chains, and return the chain of each."""
        descriptors = list(map(self.describe, updates))
        chains = []
        for descriptor, chain in zip(descriptors, self.choose_chains(descriptors), strict=True):
            if chain is None:
                chain = len(self.queues)
                self.queues.append([])
            self.queues[chain] = [*self.queues[chain], descriptor][-self.queue_length :]
            chains.append(chain)
        return chains

    @abstractmethod
    def choose_chains(self, descriptors: list[Tensor]) -> list[int | None]:
        """Return a chain for each of the `descriptors`, or None to start a new one."""

    def state_dict(self) -> dict[str, Any]:
        return {"queues": self.queues}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queues = state["queues"]


class VotingLinker(Linker):
    """The paper's linker: the first round starts the chains, and later updates are assigned by k-nearest neighbors."""

    def choose_chains(self, descriptors: list[Tensor]) -> list[int | None]:
        return [self._count_votes(descriptor) if self.queues else None for descriptor in descriptors]

    def _count_votes(self, descriptor: Tensor) -> int:
        # Descriptors have unit length, so the most similar are also the nearest.
        neighbors = sorted(
            (-_compute_similarity(descriptor, queued), chain)
            for chain, queue in enumerate(self.queues)
            for queued in queue
        )
        votes = [chain for _, chain in neighbors[: self.queue_length]]
        return max(votes, key=votes.count)  # the nearest neighbor breaks a tie


class JointLinker(Linker):
    """Assigns a round's updates jointly, at most one per chain, and starts up to `client_count` chains.

    Two updates of one round come from different clients, so their similarity calibrates the threshold below which an
    update starts a new chain. No labels are needed.
    """

    MARGIN = 0.1  # a fraction of the gap between the highest cross-client similarity and 1
    DEFAULT_CROSS_SIMILARITY = 0.5  # until a round has two updates

    def __init__(self, describe: DescriptorFunction, queue_length: int, client_count: int) -> None:
        super().__init__(describe, queue_length)
        self.client_count = client_count
        self.cross_similarities: list[float] = []  # the maximum within each round

    def choose_chains(self, descriptors: list[Tensor]) -> list[int | None]:
        chain_count = len(self.queues)
        max_new_chains = min(self.client_count - chain_count, len(descriptors))
        if max_new_chains and len(descriptors) > 1:
            self.cross_similarities.append(max(_compute_similarity(*pair) for pair in combinations(descriptors, 2)))
        baseline = max(self.cross_similarities, default=self.DEFAULT_CROSS_SIMILARITY)
        scores = np.full((len(descriptors), chain_count + max_new_chains), baseline + self.MARGIN * (1 - baseline))
        for row, descriptor in enumerate(descriptors):
            for chain, queue in enumerate(self.queues):
                scores[row, chain] = max(_compute_similarity(descriptor, queued) for queued in queue)
        columns = linear_sum_assignment(scores, maximize=True)[1].tolist()
        return [column if column < chain_count else None for column in columns]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"strangers": self.cross_similarities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.cross_similarities = state["strangers"]
