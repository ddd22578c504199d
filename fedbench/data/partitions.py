"""Partitioning samples among clients. A partition is a list of one non-empty index array per client."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedbench.errors import UserError

Partition = list[np.ndarray]


@dataclass(frozen=True)
class Partitioner:
    """A partitioning method and its parameters.

    Attributes:
        method: `iid` splits uniformly, `dirichlet` skews the labels, `classes` gives each client a few classes,
            `same_classes` gives all clients the same few, and `natural` gives each class to a single client.
        alpha: The concentration of `dirichlet`.
        classes_per_client: The class count of `classes` and `same_classes`.
        samples_per_client: The size that `partition_samples` truncates each client to. None keeps all samples.
    """

    method: Literal["iid", "dirichlet", "classes", "same_classes", "natural"]
    alpha: float
    classes_per_client: int
    samples_per_client: int | None = None

    def partition_labels(self, labels: np.ndarray, client_count: int, rng: np.random.Generator) -> Partition:
        """Partition the indices of `labels` among `client_count` clients, drawing from `rng`."""
        match self.method:
            case "iid":
                return partition_iid(len(labels), client_count, rng)
            case "dirichlet":
                return _partition_dirichlet(labels, client_count, self.alpha, rng)
            case "classes":
                return _partition_classes(labels, client_count, self.classes_per_client, rng)
            case "same_classes":
                return _partition_same_classes(labels, client_count, self.classes_per_client, rng)
            case "natural":
                classes, class_indices = np.unique(labels, return_inverse=True)
                _check_count(len(classes), client_count, "subjects")
                return _group_by_owner((rng.permutation(len(classes)) % client_count)[class_indices], client_count, rng)

    def partition_samples(
        self, pool: np.ndarray, labels: np.ndarray, client_count: int, rng: np.random.Generator, hint: str = ""
    ) -> Partition:
        """Partition `pool`, a shuffled subset of the indices of `labels`. `hint` ends the error if it is too small."""
        size, pool_size = self.samples_per_client, len(pool)

        def check_client_size(available: int) -> None:
            if available < (size or 1):
                raise UserError(
                    f"The {pool_size} private images give some of the {client_count} clients only {available}, not "
                    f"{size or 1}. Lower fl.clients{' or dataset.samples_per_client' * (available > 0)}. {hint}".strip()
                )

        check_client_size(pool_size // client_count)
        if size and self.method in ("iid", "dirichlet"):
            pool, size = pool[: size * client_count], None  # Dirichlet clients have this size on average
        partition = self.partition_labels(labels[pool], client_count, rng)
        check_client_size(min(map(len, partition)))
        return [pool[indices[:size]] for indices in partition]


def partition_iid(sample_count: int, client_count: int, rng: np.random.Generator) -> Partition:
    """Shuffle `sample_count` indices with `rng`, and split them evenly among `client_count` clients."""
    _check_count(sample_count, client_count, "samples")
    return np.array_split(rng.permutation(sample_count), client_count)


def _partition_dirichlet(labels: np.ndarray, client_count: int, alpha: float, rng: np.random.Generator) -> Partition:
    """Distribute each class by Dirichlet(alpha). An empty client takes one sample from the largest client."""
    _check_count(len(labels), client_count, "samples")
    owners = np.empty(len(labels), dtype=int)
    for label in np.unique(labels):
        mask = labels == label
        owners[mask] = rng.choice(client_count, mask.sum(), p=rng.dirichlet(np.full(client_count, alpha)))
    partition = _group_by_owner(owners, client_count, rng)
    sizes = np.bincount(owners, minlength=client_count)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        partition[empty], partition[largest] = partition[largest][:1], partition[largest][1:]
        sizes[largest] -= 1
    return partition


def _partition_classes(labels: np.ndarray, client_count: int, class_count: int, rng: np.random.Generator) -> Partition:
    """Give each client `class_count` classes, keeping the number of clients per class as even as possible."""
    classes = _find_classes(labels, class_count)
    clients_by_class: list[list[int]] = [[] for _ in classes]
    for client in rng.permutation(client_count):
        rarest_first = np.lexsort((rng.random(len(classes)), np.array(list(map(len, clients_by_class)))))
        for class_index in rarest_first[:class_count]:
            clients_by_class[class_index].append(client)
    owners = np.full(len(labels), -1)
    for label, clients in zip(classes, clients_by_class, strict=True):
        indices = rng.permutation(np.flatnonzero(labels == label))
        _check_count(len(indices), len(clients), f"samples of class {label}")
        if clients:
            owners[indices] = np.resize(clients, len(indices))
    return _group_by_owner(owners, client_count, rng)


def _partition_same_classes(
    labels: np.ndarray, client_count: int, class_count: int, rng: np.random.Generator
) -> Partition:
    """Give all clients the same classes in the same order, so that prefixes of equal length have equal labels."""
    classes = rng.choice(_find_classes(labels, class_count), class_count, replace=False)
    indices_by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in classes]
    min_size = min(map(len, indices_by_class))
    _check_count(min_size, client_count, "samples of one class")
    table = np.stack([indices[: min_size - min_size % client_count] for indices in indices_by_class], axis=1)
    return list(table.reshape(client_count, -1))


def _group_by_owner(owners: np.ndarray, client_count: int, rng: np.random.Generator) -> Partition:
    """Return each client's indices in random order. Samples with the owner -1 are dropped."""
    order = np.lexsort((rng.random(len(owners)), owners))
    return np.split(order, np.searchsorted(owners[order], np.arange(client_count)))[1:]


def _find_classes(labels: np.ndarray, min_count: int) -> np.ndarray:
    if len(classes := np.unique(labels)) < min_count:
        raise UserError(f"dataset.classes_per_client={min_count}, but there are {len(classes)} classes.")
    return classes


def _check_count(count: int, client_count: int, noun: str) -> None:
    if count < client_count:
        raise UserError(f"{count} {noun} cannot give each of {client_count} clients one. Lower fl.clients.")
