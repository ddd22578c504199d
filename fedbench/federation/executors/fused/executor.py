"""The fused executor: which clients it accepts, and which of them it trains together in a stack."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from fedbench.federation.algorithms.base import FederatedAlgorithm
from fedbench.federation.algorithms.fedavg import has_standard_clients
from fedbench.federation.client import Client, ClientResult, ClientTask, LocalTrainer
from fedbench.federation.executors.base import ClientExecutor, merge_results, train_sequentially
from fedbench.federation.executors.fused.convolutions import Convolution
from fedbench.federation.executors.fused.purity import describe_dependencies
from fedbench.federation.executors.fused.stack import build_layers, train_stack
from fedbench.federation.executors.fused.tracing import Chain, trace_chain
from fedbench.federation.local_training import BASIC_OPTIONS, LocalTraining
from fedbench.federation.messages import get_trainable_parameters
from fedbench.federation.precision import FULL_PRECISION
from fedbench.tasks.classification import Classification, LabelledImages

FUSED_OPTIONS = BASIC_OPTIONS | {"optimizer", "momentum", "weight_decay"}
# Tensor elements that a stack keeps during a step. On a CPU they should stay in the cache.
MAX_STACK_ELEMENTS = {"cpu": 2_500_000, "cuda": 250_000_000}
DATA_COPY_DISCOUNT = 4  # a stack also copies its data, of which a step reads only a part
# For one client's step. Above the first, torch's convolutions are faster; above the second, memory matters more.
MAX_COPY_OVERHEAD = {"cpu": 1_300_000, "cuda": 50_000_000}
MAX_CLIENT_ELEMENTS = 30_000_000


class FusedExecutor(ClientExecutor):
    """Trains several clients at once without autograd, where the model of `trainer` is proven to be a layer chain.

    Other models and data, and clients that would not be faster, are trained sequentially.
    """

    def __init__(self, trainer: LocalTrainer) -> None:
        super().__init__(trainer)
        self._dependencies: object = None  # of the model, when `_chains` were traced
        self._chains: dict[tuple[int, ...], Chain | None] = {}  # by image shape
        self._traced_sizes: dict[tuple[int, ...], set[int]] = {}  # the batch sizes for which each chain is valid

    def supports_algorithm(self, algorithm: FederatedAlgorithm) -> bool:
        return has_standard_clients(algorithm) and algorithm.local.uses_only(FUSED_OPTIONS)

    def _run_clients(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]:
        results = self._iter_results(algorithm, tasks, merge)
        return merge_results(results) if merge else results

    def _iter_results(
        self, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]:
        done_count = 0
        if chain := self._find_chain(tasks):
            for result in self._train_groups(chain, algorithm, tasks, merge):
                yield result
                done_count += 1
                # A defense or an aggregator has run since the yield, and may have changed what the model computes.
                if not merge and describe_dependencies(self.trainer.client.model) != self._dependencies:
                    break
            else:
                return
        yield from train_sequentially(algorithm, self.trainer, tasks[done_count:])

    def _train_groups(
        self, chain: Chain, algorithm: FederatedAlgorithm, tasks: Sequence[ClientTask], merge: bool
    ) -> Iterator[ClientResult]:
        for group, is_stack in plan_stacks(chain, algorithm.local, tasks, may_reorder=merge):
            if is_stack and self._verify_batch_sizes(algorithm.local, group):
                yield from train_stack(chain, algorithm.local, group, algorithm.get_client_lr(group[0].round), merge)
            else:
                yield from train_sequentially(algorithm, self.trainer, group)

    def _find_chain(self, tasks: Sequence[ClientTask]) -> Chain | None:
        """Return the chain that the model is currently proven to compute, if any."""
        trainer, client = self.trainer, self.trainer.client
        is_standard = type(client) is Client and type(client.task) is Classification and not vars(client.task)
        if not (is_standard and trainer.precision == FULL_PRECISION and _have_standard_data(tasks)):
            return None
        if (dependencies := describe_dependencies(client.model)) != self._dependencies:
            self._dependencies, self._chains, self._traced_sizes = dependencies, {}, {}
        optimized_ids = list(map(id, trainer.parameters.values()))
        if dependencies is None or list(map(id, get_trainable_parameters(client.model).values())) != optimized_ids:
            return None
        if (shape := tasks[0].data.shape) not in self._chains:
            self._chains[shape] = trace_chain(trainer.load_model(tasks[0].weights), tasks[0].data.images[:1])
            self._traced_sizes[shape] = {1, 2}
        return self._chains[shape]

    def _verify_batch_sizes(self, local: LocalTraining, tasks: Sequence[ClientTask]) -> bool:
        """Return whether the chain is valid for every batch size of `tasks`, as a forward pass may branch on it."""
        data, counts = tasks[0].data, {len(task.data) for task in tasks}
        sizes = {size for count in counts for size in local.get_batch_sizes(count)}
        if new_sizes := sizes - self._traced_sizes[data.shape]:
            if trace_chain(self.trainer.load_model(tasks[0].weights), data.images[:1], new_sizes) is None:
                self._chains[data.shape] = None
                return False
            self._traced_sizes[data.shape] |= new_sizes
        return True


def plan_stacks(
    chain: Chain, local: LocalTraining, tasks: Sequence[ClientTask], may_reorder: bool = False
) -> Iterator[tuple[list[ClientTask], bool]]:
    """Yield groups of `tasks`, and whether each is a stack or is left to autograd.

    Args:
        chain: The model's layers.
        local: The batch schedule and the step rule.
        tasks: The cohort's tasks.
        may_reorder: Whether tasks may be sorted by size, which makes larger stacks.
    """

    def get_group_key(task: ClientTask) -> tuple[int, int, int]:
        return id(task.weights), local.count_steps(len(task.data)), local.get_batch_size(len(task.data)).bit_length()

    for _, members in groupby(sorted(tasks, key=lambda task: len(task.data)) if may_reorder else tasks, get_group_key):
        group = list(members)
        sample_count, device = max(len(task.data) for task in group), group[0].data.labels.device.type
        layers, batch_size = build_layers(chain, local, sample_count), local.get_batch_size(sample_count)
        element_count = sum(layer.count_elements(batch_size) for layer in layers)
        overhead = sum(layer.estimate_overhead(batch_size) for layer in layers if isinstance(layer, Convolution))
        if overhead > MAX_COPY_OVERHEAD[device] or element_count > MAX_CLIENT_ELEMENTS:
            yield group, False
            continue
        element_count += group[0].data.images.numel() // DATA_COPY_DISCOUNT
        max_stack_size = max(MAX_STACK_ELEMENTS[device] // element_count, 1) * torch.get_num_threads()
        stack_count = math.ceil(len(group) / max_stack_size)
        for index in range(stack_count):
            yield group[index * len(group) // stack_count : (index + 1) * len(group) // stack_count], True


def _have_standard_data(tasks: Sequence[ClientTask]) -> bool:
    if any(type(task.data) is not LabelledImages for task in tasks) or len({task.data.shape for task in tasks}) != 1:
        return False
    # Cross-entropy also takes probabilities, and a negative label for an example to ignore.
    labels = [task.data.labels for task in tasks]
    return all(tensor.dtype == torch.int64 for tensor in labels) and bool(torch.cat(labels).min() >= 0)
