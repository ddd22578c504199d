import pytest
import torch

from tests.helpers import TINY, assert_same_weights, set_up_simulation

ACTIVE = f"{TINY} attack=mgan_ai_active"


def test_isolated_victim_does_not_affect_the_global_model():
    absent = set_up_simulation(
        TINY, "attack=none defense=dynamic_participation defense.dynamic_participation.probability=0"
    )
    assert_same_weights(set_up_simulation(ACTIVE)[1].train(), absent[1].train())


def test_isolated_model_accumulates_only_victim_updates():
    _, federation, attack = set_up_simulation(ACTIVE)
    federation.train()
    first, second, _ = attack.victim_updates
    for name, delta in first.update.delta.items():
        assert second.weights[name].equal(first.weights[name] + delta)


def test_gradient_suppression_recovers_the_update_under_secure_aggregation():
    (_, hidden, hidden_attack), (_, plain, plain_attack) = (
        set_up_simulation(ACTIVE, "defense=secure_aggregation"),
        set_up_simulation(ACTIVE),
    )
    hidden.train(), plain.train()
    assert len(hidden_attack.victim_updates) == 3
    extracted, direct = (attack.victim_updates[0].update.delta for attack in (hidden_attack, plain_attack))
    direct.popitem()  # the class head's bias cannot be extracted
    torch.testing.assert_close(extracted, direct, atol=1e-7, rtol=1e-5)


def test_enclave_prevents_model_routing():
    _, federation, attack = set_up_simulation(ACTIVE, "defense=enclave")
    assert_same_weights(federation.train(), set_up_simulation(TINY, "attack=none")[1].train())
    assert [observed.update.contributors for observed in attack.victim_updates] == [4, 4, 4]


@pytest.mark.parametrize("attack", ["mgan_ai", "mgan_ai_active"])
def test_aggregates_without_the_victim_do_not_count_as_observed_rounds(attack):
    late_join = "defense.dynamic_participation.probability=1 defense.dynamic_participation.joins_after=7"
    _, federation, attack = set_up_simulation(
        TINY, f"attack={attack} defense=[secure_aggregation,dynamic_participation] fl.rounds=9", late_join
    )
    federation.train()
    assert len(attack.victim_updates) == 2
    assert {observed.update.samples for observed in attack.victim_updates} in ({48}, {12})


def test_suppression_round_is_ignored_if_the_victim_drops_out():
    _, federation, attack = set_up_simulation(
        ACTIVE, "defense=secure_aggregation fl.clients=8 fl.dropout=0.3 fl.rounds=6"
    )
    federation.train()
    assert 0 < len(attack.victim_updates) < 6
    assert all(observed.update.delta["1.weight"].any() for observed in attack.victim_updates)


def test_visible_updates_are_collected_after_isolation_ends():
    _, federation, attack = set_up_simulation(ACTIVE, "attack.isolation_rounds=1")
    federation.train()
    assert (len(attack.victim_updates), set(attack.other_updates)) == (3, {1, 2, 3})
