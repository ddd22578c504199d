import copy
import gc
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedbench.errors import UserError
from fedbench.federation.aggregation import Aggregator
from fedbench.federation.hooks import Adversary, Defense, Route, Selection
from fedbench.sources.simulation import SimulationSource
from tests.helpers import (
    TINY,
    RecordingAdversary,
    assert_same_weights,
    build_test_experiment,
    build_toy_federation,
    build_toy_model,
    round_trip_state,
)


def train_reference(model, data, steps, lr=0.1, momentum=0.0, mu=0.0):
    local = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(local.parameters(), lr, momentum)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(local(data.images), data.labels).backward()
        for parameter, received in zip(local.parameters(), model.parameters(), strict=True):
            parameter.grad += mu * (parameter.detach() - received.detach())
        optimizer.step()
    return local.state_dict()


@pytest.mark.parametrize(("epochs", "momentum", "mu"), [(1, 0.0, 0.0), (3, 0.9, 0.0), (3, 0.0, 2.0)])
def test_the_global_model_is_the_sample_weighted_mean_of_reference_training(epochs, momentum, mu):
    federation = build_toy_federation((4, 12), rounds=2, local_epochs=epochs, momentum=momentum, proximal=mu)
    for _ in range(2):
        small, large = (train_reference(federation.model, d, epochs, 0.1, momentum, mu) for d in federation.clients)
        federation.run_round()
        for name, value in federation.model.state_dict().items():
            torch.testing.assert_close(value, (0.25 * small[name] + 0.75 * large[name]).to(value.dtype))


def test_fedsgd_is_one_step_on_the_pooled_data():
    federation = build_toy_federation((4, 12), model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 3)))
    expected = train_reference(federation.model, federation.clients[0].join(federation.clients), 1)
    torch.testing.assert_close(federation.train().model.state_dict(), expected)


def test_fedadam_steps_parameters_and_only_averages_buffers():
    recorder = RecordingAdversary()
    federation = build_toy_federation((4, 12), adversary=recorder, batch_size=3, server_optimizer="adam", server_lr=2.0)
    state = federation.train().model.state_dict()
    (observation,) = recorder.observations
    small, large = (update.tensors() for update in observation.updates)
    mean = {name: 0.25 * small[name] + 0.75 * large[name] for name in small}
    step = 2.0 * mean["4.weight"] / (mean["4.weight"].abs() + 1e-3)
    torch.testing.assert_close(state["4.weight"], observation.weights["4.weight"] + step)
    torch.testing.assert_close(state["1.running_var"], mean["1.running_var"])
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"] == 4  # 2 and 4 batches average to 3.5
    for _ in range(20):
        federation.run_round()
        assert (federation.model[1].running_var >= 0).all()


def get_cohorts(recorder):
    return [[update.sender for update in observation.updates] for observation in recorder.observations]


class Noisy(Defense):
    def transform(self, update, model, data):
        return replace(update, delta={name: d + 0.01 * torch.randn_like(d) for name, d in update.delta.items()})


def test_sampling_varies_and_a_defense_does_not_change_it():
    plain, defended = RecordingAdversary(), RecordingAdversary()
    build_toy_federation(adversary=plain, rounds=12, clients_per_round=2).train()
    build_toy_federation(adversary=defended, rounds=12, clients_per_round=2, defenses=[lambda _: Noisy()]).train()
    assert get_cohorts(plain) == get_cohorts(defended)
    assert {len(set(cohort)) for cohort in get_cohorts(plain)} == {2}
    assert {client for cohort in get_cohorts(plain) for client in cohort} == {0, 1, 2, 3}
    first, second = (recorder.observations[0].updates[0].delta["4.bias"] for recorder in (plain, defended))
    assert not first.equal(second)


def test_a_filter_selects_the_data_and_an_empty_client_is_skipped():
    class Filter(Defense):
        def filter_data(self, round, clients, model):
            return Selection([torch.arange(len(data)) < 2 * index for index, data in enumerate(clients)])

    recorder = RecordingAdversary()
    build_toy_federation(adversary=recorder, defenses=[lambda _: Filter()]).train()
    assert [(u.sender, u.samples) for u in recorder.observations[0].updates] == [(1, 2), (2, 4), (3, 6)]


def test_an_adversary_is_shown_only_the_data_of_clients_it_controls():
    shown = []

    class Poisoner(Adversary):
        controls = frozenset({2})

        def local_data(self, round, client, weights, data):
            shown.append(client)
            return data

    build_toy_federation(adversary=Poisoner(), rounds=2).train()
    assert shown == [2, 2]


def test_anonymous_updates_are_shuffled_have_no_sender_and_train_the_same_model():
    recorder = RecordingAdversary()
    anonymous = build_toy_federation(adversary=recorder, rounds=5, anonymous=True).train()
    assert get_cohorts(recorder) == [[None] * 4] * 5
    assert len({tuple(order) for order in anonymous.senders.values()}) > 1
    for observation in recorder.observations:
        assert [u.samples for u in observation.updates] == [
            len(anonymous.clients[c]) for c in anonymous.senders[observation.round]
        ]
    assert_same_weights(anonymous, build_toy_federation(rounds=5).train())


def test_resuming_continues_exactly():
    def build():
        def build_model():
            return nn.Sequential(nn.Dropout(0.2), *build_toy_model())

        return build_toy_federation(
            model=build_model, rounds=6, batch_size=2, clients_per_round=3, server_optimizer="adam"
        )

    uninterrupted, first, second = build().train(), build(), build()
    for _ in range(3):
        first.run_round()
    second.load_state_dict(round_trip_state(first.state_dict()))
    assert_same_weights(second.train(), uninterrupted)
    assert second.history == uninterrupted.history


def test_no_tensor_outlives_its_round():
    def count_live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    federation = build_toy_federation(rounds=40)
    for _ in range(5):
        federation.run_round()
    initial_count = count_live_tensors()
    federation.train()
    assert count_live_tensors() <= initial_count


def test_frozen_weights_are_neither_sent_nor_copied():
    def build_model():
        built = build_toy_model()
        built[0].requires_grad_(False)
        return built

    recorder = RecordingAdversary()
    federation = build_toy_federation(model=build_model, adversary=recorder).train()
    assert "0.weight" not in recorder.observations[0].updates[0].delta
    assert federation.trainer.client.model[0].weight is federation.model[0].weight


def test_divergence_is_a_clear_error():
    with pytest.raises(UserError, match="diverged"):
        build_toy_federation(rounds=5, lr=1e30, local_epochs=3).train()


def test_clients_apply_the_gradient_hooks_of_the_users_model():
    def build_masked_model():
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
        model[1].weight.register_hook(torch.zeros_like)
        return model

    initial, trained = (
        build_toy_federation(model=build_masked_model),
        build_toy_federation(model=build_masked_model).train(),
    )
    assert trained.model[1].weight.equal(initial.model[1].weight)
    assert not trained.model[1].bias.equal(initial.model[1].bias)


class TwoRouteAdversary(RecordingAdversary):
    def route(self, round, cohort, weights):
        return [Route(cohort[:3], weights), Route(cohort[3:], weights, adopted=False)]


@pytest.mark.parametrize("anonymous", [False, True])
def test_ground_truth_is_keyed_by_update_id_across_routes(anonymous):
    sizes, adversary = [2, 3, 4, 5, 6, 7], TwoRouteAdversary()
    trained = build_toy_federation(sizes, adversary=adversary, rounds=4, anonymous=anonymous).train()
    restored = build_toy_federation(sizes)
    restored.load_state_dict(round_trip_state(trained.state_dict()))
    assert [observation.first_index for observation in adversary.observations] == [0, 3] * 4
    for observation in adversary.observations:
        for index, update in enumerate(observation.updates, observation.first_index):
            client = sizes.index(update.samples)
            assert restored.sources[observation.round][index] == [client]
            assert (restored.senders[observation.round][index] if anonymous else update.sender) == client
    if anonymous:  # the order on one route does not reveal that on the other
        assert any(order[:3] != [client - 3 for client in order[3:]] for order in trained.senders.values())


def test_ground_truth_of_hidden_updates_lists_the_clients_of_each_route():
    class HidingAggregator(Aggregator):
        hides_updates = True

    federation = build_toy_federation(adversary=TwoRouteAdversary(), defenses=[lambda _: Defense(HidingAggregator())])
    assert federation.train().sources == {0: [[0, 1, 2], [3]]}


def test_the_simulation_source_returns_the_originals_of_each_route():
    config = build_test_experiment(
        "attack=none model=mlp", TINY, "fl.rounds=1 fl.anonymous=true fl.samples_per_round=1"
    )
    source = SimulationSource(config, config.fl)
    federation = source.federation
    federation.adversary = TwoRouteAdversary()
    updates = [update for observation in source.federation.iter_round() for update in observation.updates]
    assert len(updates) == 4
    for index, update in enumerate(updates):
        originals = source._get_originals(0, index)
        assert originals.images.equal(federation.trained_on(0, federation.senders[0][index]).images)
        assert list(update.delta.values())[-1].argmax() == originals.labels  # only the label's bias increases
