import pytest
import torch
from torch import nn

from fedbench._internal.hardware import Hardware
from fedbench.errors import UserError
from fedbench.federation.executors.process_group import start_worker_pool
from tests.federation.algorithm_helpers import Scaffold, build_federation
from tests.helpers import TINY, RecordingAdversary, assert_same_weights, build_toy_federation, set_up_simulation

CASES = [
    "model.batch_norm=true fl.clients=5 fl.momentum=0.5",
    "fl=fedadam fl.clients_per_round=3 fl.dropout=0.4",
    "defense=[clip,dp]",
    "defense=median",
]


def train_federation(case, adversary=None):
    _, federation, _ = set_up_simulation(TINY, "attack=none", case)
    federation.adversary = adversary or federation.adversary
    return federation.train()


def test_two_processes_train_the_same_model_as_one():
    def build_batch_norm_model():
        return nn.Sequential(nn.Conv2d(1, 2, 4), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 3))

    alone, watched_alone = list(map(train_federation, CASES)), train_federation("", RecordingAdversary())
    with start_worker_pool(Hardware(device="cpu", processes=2)):
        with pytest.raises(UserError, match="BatchNorm"):  # in the worker, which then skips its other client
            build_toy_federation([4, 1, 4, 4], model=build_batch_norm_model, adversary=RecordingAdversary()).train()
        together, watched = list(map(train_federation, CASES)), train_federation("", RecordingAdversary())
        stateful = build_federation(Scaffold).train()
    assert_same_weights(stateful, build_federation(Scaffold).train())
    for one, two in zip(alone, together, strict=True):
        assert_same_weights(one, two, atol=1e-5)
        assert one.aggregator.bytes_sent == two.aggregator.bytes_sent
        assert one.history[-1]["train_loss"] == pytest.approx(two.history[-1]["train_loss"], abs=1e-5)
    for one, two in zip(watched_alone.adversary.observations, watched.adversary.observations, strict=True):
        assert [update.sender for update in two.updates] == [0, 1, 2, 3]
        deltas = ([update.delta for update in observation.updates] for observation in (one, two))
        torch.testing.assert_close(*deltas, rtol=0, atol=1e-5)


def test_several_nodes_require_a_launcher():
    with pytest.raises(UserError, match="srun or torchrun"), start_worker_pool(Hardware(nodes=2)):
        pytest.fail("The worker pool started without a launcher.")
