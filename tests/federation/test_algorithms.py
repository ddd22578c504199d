from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from fedbench.federation.algorithms.fedavg import CentralTraining, FedAdam, FedAvg, FedProx
from fedbench.federation.hooks import Defense
from fedbench.federation.rounds import Federation
from fedbench.federation.settings import TrainingConfig
from fedbench.federation.training_cache import train_once
from tests.federation.algorithm_helpers import Scaffold, build_federation
from tests.helpers import TINY, assert_same_weights, build_toy_federation, round_trip_state, set_up_simulation


@pytest.mark.parametrize(
    ("options", "expected_types"),
    [
        ({}, [FedAvg]),
        ({"server_optimizer": "adam"}, [FedAdam]),
        ({"proximal": 0.1}, [FedProx, FedAvg]),
        ({"central": True, "proximal": 0.1, "server_optimizer": "adam"}, [CentralTraining, FedProx, FedAdam]),
    ],
)
def test_the_config_selects_the_algorithm(options, expected_types):
    algorithm = TrainingConfig(rounds=1, lr=0.1, **options).build_algorithm()
    assert algorithm.local.proximal == options.get("proximal", 0)
    for expected_type in expected_types:
        assert type(algorithm) is expected_type
        algorithm = getattr(algorithm, "base", None)


@pytest.mark.parametrize("client_count", [3, 32])  # the larger cohort is merged by the executor
def test_a_stateful_algorithm_matches_its_reference_implementation(client_count):
    def compute_gradient(weights, data):  # the bias is the last column
        return torch.func.grad(
            lambda w: cross_entropy(linear(data.images.flatten(1), w[:, :-1], w[:, -1]), data.labels)
        )(weights)

    def get_weights(model):
        return torch.cat([model[1].weight, model[1].bias[:, None]], 1).detach()

    federation = build_federation(Scaffold, [6] * client_count)
    weights, controls = get_weights(federation.model), torch.zeros(client_count, 3, 17)
    for _ in range(3):
        corrections, local = controls.mean(0) - controls, weights.repeat(client_count, 1, 1)
        for _ in range(2):
            local -= 0.1 * (
                torch.stack(list(map(compute_gradient, local, federation.clients, strict=True))) + corrections
            )
        weights, controls = local.mean(0), (weights - local) / 0.2 - corrections
    torch.testing.assert_close(get_weights(federation.train().model), weights)
    fedavg = build_federation(lambda base: base, [6] * client_count).train()
    assert (get_weights(fedavg.model) - weights).abs().max() > 1e-4


def test_client_and_server_state_resume_from_a_checkpoint():
    uninterrupted, interrupted, resumed = (build_federation(Scaffold, clients_per_round=2) for _ in range(3))
    interrupted.run_round()
    state = round_trip_state(interrupted.state_dict())
    assert sorted(state["parts"]["client_states"]) == interrupted.sample_cohort(0)
    resumed.load_state_dict(state)
    assert_same_weights(resumed.train(), uninterrupted.train())


@pytest.mark.parametrize(("central", "extra_parts"), [(False, set()), (True, {"local_optimizer"})])
def test_a_stateless_algorithm_adds_nothing_to_a_checkpoint(central, extra_parts):
    state = build_toy_federation(central=central).train().state_dict()
    assert set(state["parts"]) == {"server", "optimizer", "aggregator", "adversary", "screening"} | extra_parts


def test_federations_of_one_scenario_do_not_share_algorithm_state():
    first = build_federation(Scaffold).train()
    assert_same_weights(Federation(first.scenario, first.fabric).train(), first)


def test_defenses_transform_updates_that_name_no_sender():
    class ZeroingDefense(Defense):
        def transform(self, update, model, data):
            return replace(update, delta={name: 0 * value for name, value in update.delta.items()})

    trained = build_federation(Scaffold, defenses=[lambda _: ZeroingDefense()]).train()
    assert_same_weights(trained, build_federation(Scaffold))


def test_a_scenario_with_its_own_algorithm_is_not_cached(tmp_path):
    _, base, _ = set_up_simulation("attack=none model=mlp", TINY, "fl.rounds=1")
    train_once(Federation(replace(base.scenario, algorithm=Scaffold(base.algorithm)), base.fabric), tmp_path)
    assert not list(tmp_path.iterdir())
    train_once(Federation(base.scenario, base.fabric), tmp_path)
    assert list(tmp_path.iterdir())


def test_an_attack_cannot_replay_an_unknown_algorithm():
    class ScaffoldConfig(TrainingConfig):
        def build_algorithm(self):
            return Scaffold(super().build_algorithm())

    assert TrainingConfig(rounds=1, lr=0.1, momentum=0.5, proximal=0.1, server_optimizer="adam").is_plain_sgd
    assert not ScaffoldConfig(rounds=1, lr=0.1).is_plain_sgd
