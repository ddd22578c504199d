"""Fast paths opt in by allow-list."""

from dataclasses import dataclass, fields

import pytest

from fedbench.federation import local_training
from fedbench.federation.algorithms.base import AlgorithmWrapper
from fedbench.federation.algorithms.fedavg import CentralTraining, FedAdam, FedAvg, FedProx
from fedbench.federation.executors.base import SequentialExecutor
from fedbench.federation.executors.distributed import DistributedExecutor
from fedbench.federation.executors.fused.executor import FusedExecutor
from fedbench.federation.local_training import LocalTraining
from tests.federation.algorithm_helpers import Scaffold, build_federation

LOCAL = LocalTraining(lr=0.1)
FUSED = FusedExecutor(trainer=None)
DISTRIBUTED = DistributedExecutor(FUSED, pool=None, scenario=None)


class FedAvgSubclass(FedAvg):
    pass


@dataclass(frozen=True, kw_only=True)
class ExtendedTraining(LocalTraining):
    label_smoothing: float = 0.0


def build_patched_fedavg():
    algorithm = FedAvg(LOCAL)
    algorithm.train_client = lambda trainer, task: trainer.train(task, 0.5)
    return algorithm


@pytest.mark.parametrize(
    ("algorithm", "is_fused", "is_distributed"),
    [
        (FedAvg(LOCAL), True, True),
        (FedAdam(LocalTraining(lr=0.1, optimizer="adamw", weight_decay=0.1)), True, True),
        (FedAvg(LocalTraining(lr=0.1, max_grad_norm=1.0)), False, True),
        (FedProx(FedAdam(LOCAL), 0.1), False, True),
        (CentralTraining(FedAvg(LOCAL)), False, False),
        (Scaffold(FedAvg(LOCAL)), False, False),
        (FedProx(Scaffold(FedAvg(LOCAL)), 0.1), False, False),
        (AlgorithmWrapper(FedAvg(LOCAL)), False, False),
        (FedAvgSubclass(LOCAL), False, False),
        (FedAvg(ExtendedTraining(lr=0.1)), False, False),
        (build_patched_fedavg(), False, False),
    ],
)
def test_fast_paths_support_only_listed_algorithms_and_options(algorithm, is_fused, is_distributed):
    assert FUSED.supports_algorithm(algorithm) == is_fused
    assert DISTRIBUTED.supports_algorithm(algorithm) == is_distributed
    assert SequentialExecutor(trainer=None).supports_algorithm(algorithm)


@pytest.mark.parametrize("executor", [FUSED, DISTRIBUTED])
def test_a_new_training_option_disables_a_fast_path_unless_it_has_its_default(executor, monkeypatch):
    monkeypatch.setattr(local_training, "LocalTraining", ExtendedTraining)  # as if the field had been added to it
    assert len(fields(ExtendedTraining)) == len(fields(LocalTraining)) + 1
    assert executor.supports_algorithm(FedAvg(ExtendedTraining(lr=0.1)))
    with pytest.raises(ValueError, match=r"does not support FedAvg.*label_smoothing=0\.1"):
        executor.run_clients(FedAvg(ExtendedTraining(lr=0.1, label_smoothing=0.1)), [])


def test_a_federation_falls_back_to_the_sequential_executor():
    assert type(build_federation(lambda base: base).executor) is FusedExecutor
    assert type(build_federation(lambda base: base, fused=False).executor) is SequentialExecutor
    assert type(build_federation(Scaffold).executor) is SequentialExecutor
