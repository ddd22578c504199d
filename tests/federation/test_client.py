import pytest
import torch
from torch import nn

from fedbench.errors import UserError
from fedbench.federation.hooks import Defense
from fedbench.federation.messages import clone_weights
from tests.helpers import RecordingAdversary, assert_same_weights, build_toy_federation, build_toy_model


def record_batches(federation):
    """Train, and return every batch that the clients' model was given."""
    batches = []
    federation.trainer.client.model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    federation.train()
    return batches


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("samples", [None, 1, 5])
def test_trained_on_gives_the_examples_in_the_order_used(shuffle, samples):
    def build_model():
        return nn.Sequential(nn.Dropout(0.2), *build_toy_model())

    recorder = RecordingAdversary()
    recipe = {"rounds": 2, "batch_size": 2, "shuffle": shuffle, "samples_per_round": samples}
    federation = build_toy_federation(model=build_model, adversary=recorder, **recipe)
    inputs = torch.cat(record_batches(federation))
    truths = [federation.trained_on(round, client) for round in range(2) for client in range(4)]
    assert inputs.equal(torch.cat([truth.images for truth in truths]))
    counts = [min(size, samples or size) for size in (4, 12, 8, 6)] * 2
    assert [update.samples for observation in recorder.observations for update in observation.updates] == counts


def test_unshuffled_batches_come_in_stored_order_every_epoch():
    federation = build_toy_federation([7], batch_size=3, local_epochs=2, shuffle=False)
    assert torch.cat(record_batches(federation)).equal(federation.clients[0].images.repeat(2, 1, 1, 1))


def test_each_round_draws_other_examples_without_repeats():
    federation = build_toy_federation([12], samples_per_round=4, shuffle=False)
    draws = [frozenset(federation.trained_on(round, 0).images[:, 0, 0, 0].tolist()) for round in range(5)]
    assert len(set(draws)) == 5
    assert {len(draw) for draw in draws} == {4}


def test_a_defense_gets_the_received_model_and_the_examples_used():
    calls = []

    class RecordingDefense(Defense):
        def transform(self, update, model, data):
            calls.append((clone_weights(model.state_dict()), data))
            return update

    federation = build_toy_federation([12], defenses=[lambda _: RecordingDefense()], samples_per_round=3, shuffle=False)
    sent = federation.server.get_weights()
    federation.train()
    ((weights, data),) = calls
    torch.testing.assert_close(weights, sent, rtol=0, atol=0)
    assert data.images.equal(federation.trained_on(0, 0).images)


def test_eval_mode_does_not_update_batch_norm_statistics():
    recorder = RecordingAdversary()
    build_toy_federation(adversary=recorder, mode="eval").train()
    (observation,) = recorder.observations
    assert all(value.equal(observation.weights[name]) for name, value in observation.updates[0].buffers.items())


def test_batch_norm_on_one_value_is_a_clear_error():
    def build_model():
        return nn.Sequential(nn.Conv2d(1, 2, 4), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 3))

    with pytest.raises(UserError, match=r"fl\.mode=eval"):
        build_toy_federation(model=build_model, batch_size=3).train()
    build_toy_federation(model=build_model, batch_size=3, mode="eval").train()


def test_poisson_cohorts_vary_in_size_around_the_rate():
    recorder = RecordingAdversary()
    build_toy_federation(
        adversary=recorder, rounds=100, clients_per_round=1, sampling="poisson", eval_every=None
    ).train()
    sizes = [len(observation.updates) for observation in recorder.observations]
    assert len(sizes) < 85  # about a third of the rounds are empty
    assert max(sizes) > 1
    assert 75 < sum(sizes) < 125
    assert_same_weights(build_toy_federation(sampling="poisson").train(), build_toy_federation().train())


def test_central_training_is_one_optimizer_on_the_pooled_data():
    recipe = {"rounds": 3, "optimizer": "adamw", "weight_decay": 0.1, "max_grad_norm": 0.2, "schedule": "linear"}
    federation = build_toy_federation(
        central=True, shuffle=False, model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), **recipe
    )
    model, pooled = federation.scenario.build_initial_model(), federation.clients[0]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for lr in (0.1, 0.2 / 3, 0.1 / 3):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pooled.images), pooled.labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    assert len(pooled) == 30
    torch.testing.assert_close(federation.train().model.state_dict(), model.state_dict())
