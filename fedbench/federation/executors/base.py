"""The executor interface, and the sequential executor against which the others are tested."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from fedbench.federation.aggregation import compute_weighted_mean
from fedbench.federation.algorithms.base import FederatedAlgorithm
from fedbench.federation.client import ClientResult, ClientTask, LocalTrainer
from fedbench.federation.messages import Update


class ClientExecutor(ABC):
    """Runs the local training of a cohort. `trainer` holds this process's working model."""

    def __init__(self, trainer: LocalTrainer) -> None:
        self.trainer = trainer

    @abstractmethod
    def supports_algorithm(self, algorithm: FederatedAlgorithm) -> bool:
        """Return whether this executor implements all of `algorithm`. A fast path must decide by an allow-list."""

    def run_clients(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool = False
    ) -> Iterator[ClientResult]:
        """Train each client lazily.

        Args:
            algorithm: The algorithm. One that this executor does not support raises a ValueError.
            tasks: One task per client.
            merge: If set, the results are weighted means of disjoint groups of clients. Otherwise there is one result
                per task, in order.
        """
        if not self.supports_algorithm(algorithm):
            raise ValueError(f"{type(self).__name__} does not support {type(algorithm).__name__}, {algorithm.local}")
        return self._run_clients(algorithm, tasks, merge)

    @abstractmethod
    def _run_clients(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]: ...


class SequentialExecutor(ClientExecutor):
    """Calls `train_client` for one client at a time, and so supports every algorithm."""

    def supports_algorithm(self, algorithm: FederatedAlgorithm) -> bool:
        return True

    def _run_clients(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]:
        results = train_sequentially(algorithm, self.trainer, tasks)
        return merge_results(results) if merge else results


def train_sequentially(
    algorithm: FederatedAlgorithm, trainer: LocalTrainer, tasks: Iterable[ClientTask]
) -> Iterator[ClientResult]:
    """Yield the result of `algorithm` with `trainer` for each of `tasks`, under that task's random stream."""
    for task in tasks:
        with task.streams.torch(*task.stream_name):
            result = algorithm.train_client(trainer, task)
        yield result


def merge_results(results: Iterable[ClientResult]) -> Iterator[ClientResult]:
    """Yield the weighted mean of `results`, if there are any, holding one of them at a time."""
    losses: list[float] = []

    def iter_updates() -> Iterator[Update]:
        for result in results:
            losses.extend(result.losses)
            yield result.update

    if mean := compute_weighted_mean(iter_updates()):
        yield ClientResult(mean, losses)
