"""The round loop."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from lightning import Fabric
from torch import nn

from fedbench._internal.cache import compute_fingerprint
from fedbench._internal.checkpoints import Checkpoint
from fedbench._internal.progress import track_progress
from fedbench.errors import IncompatibleOptionsError, UserError
from fedbench.federation.aggregation import Aggregator
from fedbench.federation.client import ClientTask
from fedbench.federation.executors.distributed import DistributedExecutor, build_local_executor, current_worker_pool
from fedbench.federation.filtering import FilterPipeline
from fedbench.federation.hooks import Adversary, Defense, Deployment, Guarantee, Route
from fedbench.federation.messages import Observation, Update
from fedbench.federation.scenario import Scenario
from fedbench.federation.server import Server
from fedbench.tasks.base import Examples

# From this size, the executor averages an unobserved cohort without building each update. That changes only rounding.
MIN_MERGED_COHORT_SIZE = 32

log = logging.getLogger(__name__)


class Federation:
    """Trains `scenario` on the device of `fabric`, with an optional `adversary`: call `train`.

    Attributes:
        algorithm: This federation's instance of the algorithm.
        executor: Trains clients in this process.
        screening: The data filters' selections.
        secret_streams: The random streams of the defenses and of anonymization.
        round: The number of completed rounds.
        history: The training loss and the quality metrics after each round.
        client_states: What the algorithm keeps on each client.
        sources: Ground truth, for evaluation only. `sources[round][index]` lists the clients behind the update with
            the ID `(round, index)`, where `index` counts all updates observed in the round, across routes.
        senders: Likewise, the sender of each anonymous update.
        seconds: The time spent in rounds, excluding the adversary's work.
    """

    def __init__(self, scenario: Scenario, fabric: Fabric, adversary: Adversary | None = None) -> None:
        self.scenario, self.recipe, self.streams = scenario, scenario.recipe, scenario.streams
        self.fabric, self.adversary = fabric, adversary or Adversary()
        self.algorithm = scenario.build_algorithm()
        # An attack can guess the seed, so the draws that protect clients also depend on their private data.
        has_secrets = scenario.defenses or self.recipe.anonymous
        self.secret_streams = self.streams.child(compute_fingerprint(scenario.clients) if has_secrets else "")
        self.defenses = [self._build_defense(build) for build in scenario.defenses]
        aggregators = [defense.aggregator for defense in self.defenses if defense.aggregator]
        if len(aggregators) > 1:
            raise IncompatibleOptionsError("Two of the defenses each replace the aggregation. Keep one of them.")
        self.aggregator = aggregators[0] if aggregators else Aggregator()
        if self.defenses and not self.algorithm.is_federated:
            raise IncompatibleOptionsError(
                "Central training has no clients for a defense to protect. Add fl=fedadam or fl=fedavg."
            )

        self.set_client_data(scenario.clients)
        self.test = scenario.test.to(fabric.device) if scenario.test else None
        self.server = Server(scenario.build_initial_model(), self.algorithm.build_server_optimizer)
        fabric.setup_module(self.server)
        self.executor = build_local_executor(scenario, self.algorithm, _copy_for_training(self.model), fabric)
        self.trainer = self.executor.trainer

        self.round = 0
        self.history: list[dict[str, float]] = []
        self.client_states: dict[int, dict[str, Any]] = {}
        self.sources: dict[int, list[list[int]]] = {}
        self.senders: dict[int, list[int | None]] = {}
        self.seconds = 0.0
        self._losses: list[float] = []

    def _build_defense(self, build: Callable[[Deployment], Defense]) -> Defense:
        # The stream is named after the defense, not its index, so other defenses do not change its draws.
        streams = self.secret_streams.child("defence", getattr(build, "func", type(build)).__name__)
        return build(Deployment(self.scenario.task, self.recipe, self.scenario.protected, streams))

    def set_client_data(self, clients: Sequence[Examples]) -> None:
        """Replace each client's examples with those in `clients`, before training."""
        self.scenario = replace(self.scenario, clients=clients)
        client_data = self.algorithm.assign_data([data.to(self.fabric.device) for data in clients])
        self.screening = FilterPipeline(client_data, self.recipe.arrival_rounds)

    @property
    def clients(self) -> Sequence[Any]:
        """The examples that each client currently trains on."""
        return self.screening.filtered_data

    @property
    def model(self) -> nn.Module:
        """The global model."""
        return self.server.model

    def train(self, label: str = "rounds", checkpoint: Checkpoint | None = None, keep: bool = False) -> Federation:
        """Run the remaining rounds and return this federation.

        Args:
            label: The name of the progress bar.
            checkpoint: Where training resumes from, and is saved periodically.
            keep: Whether to save the final state even if no save is due.
        """
        for observation in self.iter_training(label, checkpoint, keep):
            self.adversary.observe(observation)
        return self

    def iter_training(self, label: str, checkpoint: Checkpoint | None, keep: bool = False) -> Iterator[Observation]:
        """Like `train`, but yield each observation to the caller, who passes it to the adversary."""
        if checkpoint and (state := checkpoint.load()):
            self.load_state_dict(state)
            log.info("Restored %d of %d rounds: %s", self.round, self.recipe.rounds, label)
        if not self.recipe.rounds:  # a run may evaluate only its filters
            self.screening.run_filters(self.round, self.defenses, self.model)
            self.seconds = self.screening.seconds
        for _ in track_progress(range(self.round, self.recipe.rounds), label):
            # Draws from the global generator then do not depend on where training was interrupted.
            with self.streams.torch("round", self.round):
                yield from self.iter_round()
            if checkpoint and (checkpoint.due or (keep and self.round == self.recipe.rounds)):
                checkpoint.save(self.state_dict())

    def run_round(self) -> None:
        """Run one round, and pass its observations to the adversary."""
        for observation in self.iter_round():
            self.adversary.observe(observation)

    def iter_round(self) -> Iterator[Observation]:
        """Run one round. If the adversary watches it, yield the observation of each route."""
        start_time = time.perf_counter()
        self.screening.run_filters(self.round, self.defenses, self.model)
        cohort, weights = self.sample_cohort(self.round), self.algorithm.build_broadcast(self.server)
        router = self.adversary if self.aggregator.allows_steering else Adversary()
        self._losses = []
        self.sources.pop(self.round, None)  # left by an interrupted attempt at this round
        self.senders.pop(self.round, None)
        observations = [self._run_exchange(route) for route in router.route(self.round, cohort, weights)]
        self.seconds += time.perf_counter() - start_time
        yield from filter(None, observations)
        self.round += 1
        self._record_history()

    def guarantees(self) -> dict[str, Guarantee]:
        """Return the defenses' guarantees for the completed rounds, by metric name."""
        guarantees: dict[str, Guarantee] = {}
        for defense in self.defenses:
            guarantees |= defense.guarantees(self.round, self.defenses, self.adversary)
        return guarantees

    def trained_on(self, round: int, client: int) -> Any:
        """Return the examples of an honest `client` in `round`, in its first epoch's order. For evaluation only."""
        data = self._sample_examples(round, client, self.screening.get_data_in_round(round, client))
        with self.streams.torch(*ClientTask(round, client, data, {}, self.streams).stream_name):
            return data[next(self.algorithm.local.iter_orders(len(data)))]

    def sample_cohort(self, round: int) -> list[int]:
        """Return the clients that are sampled in `round`, are admitted by the defenses and have examples."""
        rng = self.streams.numpy("sampling", round)
        if self.recipe.sampling == "poisson":
            cohort = (rng.random(len(self.clients)) < self.recipe.sampling_rate).nonzero()[0].tolist()
        else:
            size = min(self.recipe.cohort_size, len(self.clients))
            cohort = sorted(rng.choice(len(self.clients), size, replace=False).tolist())
        for defense in self.defenses:
            cohort = list(defense.admit(round, cohort))
        return [client for client in cohort if len(self.clients[client])]

    def _sample_examples(self, round: int, client: int, data: Examples) -> Examples:
        count = self.recipe.samples_per_round
        if count is None or count >= len(data):
            return data
        indices = self.streams.numpy("examples", round, client).choice(len(data), count, replace=False)
        return data[torch.from_numpy(indices).sort().values]

    def _run_exchange(self, route: Route) -> Observation | None:
        is_watched = self.adversary.watches(self.round)
        clients = [client for client in route.clients if not self._drops_out(client)]
        updates: Iterable[Update] = self._train_clients(clients, route, is_watched)
        visible: list[Update] = []
        if is_watched and not self.aggregator.hides_updates:
            updates = visible = list(updates)
        self.aggregator.announce(route.weights)
        mean = self.aggregator.aggregate(self.round, route.clients, updates)
        if mean is not None:
            self._check_finite(sum(delta.sum().item() for delta in mean.delta.values()))
        if route.adopted:
            self._release_aggregate(mean)
        return self._record_observation(route, clients, visible, mean) if is_watched and mean is not None else None

    def _record_observation(self, route: Route, clients: list[int], visible: list[Update], mean: Update) -> Observation:
        """Append the route's ground truth to that of the round. Without `visible` updates, the server sees `mean`."""
        sources = self.sources.setdefault(self.round, [])
        first_index, answered = len(sources), None if self.recipe.anonymous else frozenset(clients)
        if self.recipe.anonymous and not self.aggregator.hides_updates:
            route_name = [first_index] if first_index else []  # each route of a round has its own permutation
            order = self.secret_streams.numpy("shuffling", self.round, *route_name).permutation(len(visible))
            clients = [clients[index] for index in order]
            visible = [replace(visible[index], sender=None) for index in order]
            self.senders.setdefault(self.round, []).extend(clients if visible else [None])
        sources += [[client] for client in clients] if visible else [clients]
        return Observation(self.round, route.weights, visible or [mean], answered, first_index)

    def _release_aggregate(self, mean: Update | None) -> None:
        for index, defense in enumerate(self.defenses):
            with self.secret_streams.torch("release", self.round, index):
                mean = defense.release(self.round, mean, self.model)
        if mean is not None:
            self.algorithm.apply_aggregate(self.server, self.round, mean)

    def _drops_out(self, client: int) -> bool:
        probability = self.recipe.dropout
        return probability > 0 and self.streams.numpy("dropout", self.round, client).random() < probability

    def _train_clients(self, clients: list[int], route: Route, is_watched: bool) -> Iterator[Update]:
        tasks = [self._build_task(client, route) for client in clients]
        transforms = {getattr(defense.transform, "__func__", None) for defense in self.defenses} - {Defense.transform}
        merge = not (is_watched or transforms) and type(self.aggregator) is Aggregator
        pool = current_worker_pool.get()
        executor = DistributedExecutor(self.executor, pool, self.scenario) if pool and len(tasks) > 1 else None
        if executor and executor.supports_algorithm(self.algorithm):
            results = executor.run_clients(self.algorithm, tasks, merge)
        else:
            if executor and not self.round:
                log.warning("%s cannot be distributed, so one process trains it.", type(self.algorithm).__name__)
            merge = merge and len(tasks) >= MIN_MERGED_COHORT_SIZE
            results = self.executor.run_clients(self.algorithm, tasks, merge)
        for task, (update, losses) in zip(tasks, results, strict=False):  # there are fewer merged results than tasks
            self._check_finite(sum(losses))
            if route.adopted:
                self._losses += losses
            yield update if merge else self._transform_update(update, task)

    def _build_task(self, client: int, route: Route) -> ClientTask:
        weights, data = route.exceptions.get(client, route.weights), self.clients[client]
        if client in self.adversary.controls:
            start_time = time.perf_counter()
            data = self.adversary.local_data(self.round, client, weights, data)
            self.seconds -= time.perf_counter() - start_time
        data, state = self._sample_examples(self.round, client, data), self.client_states.setdefault(client, {})
        return ClientTask(self.round, client, data, weights, self.streams, state)

    def _transform_update(self, update: Update, task: ClientTask) -> Update:
        for index, defense in enumerate(self.defenses):
            with self.secret_streams.torch("noise", self.round, task.client, index):
                update = defense.transform(update, self.trainer.load_model(task.weights), task.data)
        return update

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            noise = ", or any noise that a defense adds" if self.defenses else ""
            raise UserError(f"Training diverged in round {self.round + 1}. Lower fl.lr or fl.server_lr{noise}.")

    def _record_history(self) -> None:
        entry = {"round": self.round} | ({"train_loss": fmean(self._losses)} if self._losses else {})
        interval = self.recipe.eval_every
        if self.test and (self.round == self.recipe.rounds or (interval and self.round % interval == 0)):
            metrics = self.scenario.task.evaluate(self.model, self.test)
            entry |= {name: values.float().mean().item() for name, values in metrics.items()}
        self.history.append(entry)

    def _get_stateful_parts(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("server", "aggregator", "adversary", "screening")}
        parts["optimizer"] = self.server.optimizer
        if self.algorithm.local.keeps_optimizer_state:
            parts["local_optimizer"] = self.trainer.optimizer
        return parts | {f"defense{index}": defense for index, defense in enumerate(self.defenses)}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, including the adversary's and the defenses'. It loads with `weights_only`."""
        counters = {name: getattr(self, name) for name in ("round", "history", "senders", "sources", "seconds")}
        parts = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        if algorithm_state := self.algorithm.state_dict():
            parts["algorithm"] = algorithm_state
        if client_states := {client: state for client, state in self.client_states.items() if state}:
            parts["client_states"] = client_states
        return copy.deepcopy({"counters": counters, "parts": parts})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which `state_dict` returned."""
        state = copy.deepcopy(state)
        vars(self).update(state["counters"])
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state["parts"][name])
        if "algorithm" in state["parts"]:
            self.algorithm.load_state_dict(state["parts"]["algorithm"])
        self.client_states = state["parts"].get("client_states", {})


def _copy_for_training(model: nn.Module) -> nn.Module:
    """Return a copy of `model` that shares its frozen parameters and keeps its gradient hooks."""
    duplicate = copy.deepcopy(model, {id(value): value for value in model.parameters() if not value.requires_grad})
    for original, parameter in zip(model.parameters(), duplicate.parameters(), strict=True):
        if parameter is not original:  # `deepcopy` drops a tensor's gradient hooks
            for hook in (original._backward_hooks or {}).values():
                parameter.register_hook(hook)
    return duplicate
