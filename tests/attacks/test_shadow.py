from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench._internal.random_streams import Streams
from fedbench.attacks.shadow import (
    FULL_PARTICIPATION,
    build_shadow_scenario,
    partition_into_shards,
    sample_paired_members,
    train_shadow,
)
from fedbench.federation.rounds import Federation
from tests.helpers import TINY, TINY_TEXT, assert_same_weights, build_test_experiment, set_up_simulation


@settings(derandomize=True, deadline=None, max_examples=50)
@given(labels=st.lists(st.integers(0, 4), min_size=1, max_size=40), client_count=st.integers(1, 8))
def test_shards_partition_the_data_among_nonempty_clients(labels, client_count):
    clients = partition_into_shards(torch.arange(len(labels)), torch.tensor(labels), client_count)
    assert len(clients) == min(client_count, len(labels))
    assert all(map(len, clients))
    assert sorted(torch.cat(clients).tolist()) == list(range(len(labels)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(size=st.integers(2, 20), pair_count=st.integers(1, 4), seed=st.integers(0, 2**32))
def test_each_candidate_is_in_one_shadow_of_each_pair(size, pair_count, seed):
    members = sample_paired_members(range(size), 2 * pair_count, Streams(seed))
    for first, second in zip(members[::2], members[1::2], strict=True):
        assert sorted(first + second) == list(range(size))
        assert len(first) == size // 2
    assert sample_paired_members(range(size), 2 * pair_count - 1, Streams(seed)) == members[:-1]


@pytest.mark.parametrize("overrides", [f"{TINY} attack=none model=mlp", TINY_TEXT], ids=["images", "text"])
def test_shadow_of_any_task_is_trained_once(overrides, tmp_path, monkeypatch):
    population, _, attack = set_up_simulation(overrides)
    knowledge = replace(attack.knowledge, cache=tmp_path)
    scenario = build_shadow_scenario(knowledge, [population.test[torch.arange(4)]], index=0)
    trained = train_shadow(knowledge, scenario, "shadow")
    assert trained.round == knowledge.recipe.rounds
    monkeypatch.setattr(Federation, "train", lambda *_, **__: pytest.fail("the shadow was trained again"))
    assert_same_weights(train_shadow(knowledge, scenario, "shadow"), trained)


def test_shadow_scenario_applies_defenses_and_overrides_only_on_request():
    knowledge = set_up_simulation(TINY, "attack=none model=mlp fl.clients_per_round=3 fl.dropout=0.5")[2].knowledge
    knowledge = replace(knowledge, defenses=build_test_experiment("defense=clip").defenses)
    clients = [knowledge.public] * 2
    imitation = build_shadow_scenario(knowledge, clients, index=1, use_defenses=True)
    undefended = build_shadow_scenario(knowledge, clients, training_overrides=FULL_PARTICIPATION)
    assert (len(imitation.defenses), imitation.recipe.clients_per_round, imitation.recipe.dropout) == (1, 2, 0.5)
    assert (len(undefended.defenses), undefended.recipe.clients_per_round, undefended.recipe.dropout) == (0, None, 0)
    assert imitation.streams != undefended.streams
