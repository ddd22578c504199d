"""Training one federation in several processes. Rank 0 runs the job, and the workers train the clients it sends."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Any

import cloudpickle
import torch
from lightning import Fabric
from torch import distributed, nn

from fedbench.federation.algorithms.base import FederatedAlgorithm
from fedbench.federation.algorithms.fedavg import has_standard_clients
from fedbench.federation.client import Client, ClientResult, ClientTask, LocalTrainer
from fedbench.federation.executors.base import ClientExecutor, SequentialExecutor
from fedbench.federation.executors.fused.executor import FusedExecutor
from fedbench.federation.local_training import REPLAYABLE_OPTIONS
from fedbench.federation.messages import Weights
from fedbench.federation.scenario import Scenario

DISTRIBUTED_OPTIONS = REPLAYABLE_OPTIONS | {"optimizer", "weight_decay", "max_grad_norm"}


def build_local_executor(
    scenario: Scenario, algorithm: FederatedAlgorithm, model: nn.Module, fabric: Fabric
) -> ClientExecutor:
    """Return the fastest single-process executor that `scenario` and `algorithm` allow, for `model` on `fabric`."""
    trainer = LocalTrainer(Client(model, scenario.task, algorithm.local), fabric, scenario.arithmetic)
    fused = FusedExecutor(trainer)
    return fused if scenario.recipe.fused and fused.supports_algorithm(algorithm) else SequentialExecutor(trainer)


class WorkerPool:
    """The connection between rank 0 and the workers of the process `group`."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self.group = group
        self.pending_ranks: deque[int] = deque()  # the sender of each result that rank 0 has yet to receive

    def serve_requests(self, fabric: Fabric) -> None:
        """As a worker, train clients on the device of `fabric` until rank 0 disconnects."""
        while True:
            try:
                pickled_scenario, tasks, merge = self._receive_message(0)
            except RuntimeError:  # the connection was closed
                return
            try:
                algorithm, executor = _load_scenario(pickled_scenario, fabric)
                for result in executor.run_clients(algorithm, _move_tasks(tasks, fabric.device), merge):
                    self.send_message(_move_result(result, "cpu"), 0)
            except Exception as error:
                self.send_message(error, 0)

    def receive_result(self) -> ClientResult | Exception:
        """Return the next pending result, or the error after which its worker sends no more."""
        result = self._receive_message(rank := self.pending_ranks.popleft())
        if isinstance(result, Exception):
            self.pending_ranks = deque(other for other in self.pending_ranks if other != rank)
        return result

    def send_message(self, message: object, rank: int) -> None:
        """Send the pickled `message` to the process `rank`."""
        distributed.send_object_list([message], rank, self.group)

    def _receive_message(self, rank: int) -> Any:
        messages = [None]
        distributed.recv_object_list(messages, rank, self.group)
        return messages[0]


current_worker_pool: ContextVar[WorkerPool | None] = ContextVar("current_worker_pool", default=None)


class DistributedExecutor(ClientExecutor):
    """Shards a cohort of `scenario` over the processes of `pool`. Rank 0 trains its shard with `local_executor`."""

    def __init__(self, local_executor: ClientExecutor, pool: WorkerPool, scenario: Scenario) -> None:
        super().__init__(local_executor.trainer)
        self.local_executor, self.pool, self.scenario = local_executor, pool, scenario

    def supports_algorithm(self, algorithm: FederatedAlgorithm) -> bool:
        # Workers return no state.
        return has_standard_clients(algorithm) and algorithm.local.uses_only(DISTRIBUTED_OPTIONS)

    def _run_clients(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]:
        pool = self.pool
        while pool.pending_ranks:  # an aggregator may not have consumed all earlier results
            pool.receive_result()
        shard_count = min(pool.group.size(), len(tasks))
        scenario = replace(self.scenario, clients=(), test=None, defenses=(), algorithm=algorithm)
        pickled_scenario = cloudpickle.dumps(scenario)
        for rank in range(1, shard_count):
            pool.send_message((pickled_scenario, _move_tasks(tasks[rank::shard_count], "cpu"), merge), rank)
        ranks = [index % shard_count for index in range(shard_count if merge else len(tasks))]
        pool.pending_ranks.extend(filter(None, ranks))
        local_results = self.local_executor.run_clients(algorithm, tasks[:: max(shard_count, 1)], merge)
        for rank in ranks:
            result = pool.receive_result() if rank else next(local_results)
            if isinstance(result, Exception):
                raise result
            yield _move_result(result, self.trainer.fabric.device)


@lru_cache(maxsize=1)
def _load_scenario(pickled_scenario: bytes, fabric: Fabric) -> tuple[FederatedAlgorithm, ClientExecutor]:
    scenario = cloudpickle.loads(pickled_scenario)
    model = scenario.build_initial_model()
    return scenario.algorithm, build_local_executor(scenario, scenario.algorithm, model, fabric)


def _move_tasks(tasks: Sequence[ClientTask], device: torch.device | str) -> list[ClientTask]:
    """Tasks that share their weights still do afterward, so those are sent once."""
    distinct = {id(task.weights): task.weights for task in tasks}
    moved = {key: _move_weights(weights, device) for key, weights in distinct.items()}
    return [replace(task, data=task.data.to(device), weights=moved[id(task.weights)]) for task in tasks]


def _move_result(result: ClientResult, device: torch.device | str) -> ClientResult:
    delta, buffers = _move_weights(result.update.delta, device), _move_weights(result.update.buffers, device)
    return ClientResult(replace(result.update, delta=delta, buffers=buffers), result.losses)


def _move_weights(weights: Weights, device: torch.device | str) -> Weights:
    return {name: value.to(device) for name, value in weights.items()}
