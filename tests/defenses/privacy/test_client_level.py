import json

import pytest
import torch
from torch import nn

from fedbench.config import compose
from fedbench.defenses.privacy.accountant import ADD_OR_REMOVE_ONE, REPLACE_ONE, GaussianEvent, PrivacyAccountant
from fedbench.defenses.settings import (
    Clip,
    DifferentialPrivacy,
    DynamicParticipation,
    Enclave,
    Noise,
    Quantize,
    SecureAggregation,
    Soteria,
)
from fedbench.experiment import run_experiment
from fedbench.federation.hooks import Adversary, Defense, Route
from fedbench.job import run_job
from fedbench.reporting.terminal import print_summary
from tests.defenses.helpers import flatten_tensors
from tests.helpers import (
    TINY,
    RecordingAdversary,
    assert_same_weights,
    build_test_experiment,
    build_toy_federation,
    round_trip_state,
)

BOUND = 0.01
SOTERIA, QUANTIZE = Soteria(rate=0.5, max_images=2), Quantize(bits=4)


def build_dp_settings(placement, noise_multiplier=2.0):
    return DifferentialPrivacy(placement=placement, noise_multiplier=noise_multiplier, bound=BOUND, delta=1e-5)


LOCAL, CENTRAL = build_dp_settings("local"), build_dp_settings("central")
for_both_placements = pytest.mark.parametrize("defense", [LOCAL, CENTRAL], ids=["local", "central"])


def build_wide_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 200), nn.Linear(200, 3))


def iter_model_changes(federation):
    """Train, and yield each round's change of the global model."""
    for _ in range(federation.recipe.rounds):
        before = flatten_tensors(federation.server.get_weights())
        federation.run_round()
        yield flatten_tensors(federation.server.get_weights()) - before


def compute_epsilon(noise_multiplier, sample_rate, count):
    """Return epsilon at a sensitivity of 1."""
    events = [GaussianEvent(noise_multiplier, count, sample_rate)]
    return PrivacyAccountant(1e-5, "", adjacency=ADD_OR_REMOVE_ONE, events=events).compute_epsilon()


@for_both_placements
def test_buffers_and_true_sample_counts_are_not_uploaded(defense, caplog):
    recorder = RecordingAdversary()
    federation = build_toy_federation(adversary=recorder, defenses=[defense], rounds=2, batch_size=2).train()
    initial = federation.scenario.build_initial_model().state_dict()
    for update in (update for observation in recorder.observations for update in observation.updates):
        assert update.samples == 1
        assert len(update.buffers) == 3
        assert all(value.equal(initial[name]) for name, value in update.buffers.items())
    assert caplog.text.count("withholds buffers") == 1


def test_local_noise_is_independent_across_uploads_within_a_round():
    class QueriesTwice(RecordingAdversary):
        def route(self, round, cohort, weights):
            return [Route(cohort, weights), Route(cohort, weights)]

    recorder = QueriesTwice()
    federation = build_toy_federation(
        (4, 6), model=build_wide_model, adversary=recorder, defenses=[LOCAL], rounds=2
    ).train()
    deltas = torch.stack(
        [flatten_tensors(update.delta) for observation in recorder.observations for update in observation.updates]
    )
    torch.testing.assert_close(deltas.std(1), torch.full([8], 2 * BOUND), rtol=0.05, atol=0)
    assert (deltas.corrcoef() - torch.eye(8)).abs().max() < 0.1
    assert federation.guarantees()["epsilon"].epsilon == compute_epsilon(1.0, 1.0, 4)


def test_central_updates_are_clipped_and_summed_with_equal_weights_and_a_fixed_divisor():
    recorder = RecordingAdversary()
    options = {"rounds": 8, "clients_per_round": 2, "sampling": "poisson", "dropout": 0.2}
    steps = list(
        iter_model_changes(
            build_toy_federation(
                model=build_wide_model, adversary=recorder, defenses=[build_dp_settings("central", 0.0)], **options
            )
        )
    )
    assert len({len(observation.updates) for observation in recorder.observations}) > 1
    for observation in recorder.observations:
        deltas = torch.stack([flatten_tensors(update.delta) for update in observation.updates])
        torch.testing.assert_close(deltas.norm(dim=1), torch.full([len(deltas)], BOUND))
        torch.testing.assert_close(steps[observation.round], deltas.sum(0) / 1.6, rtol=0, atol=1e-7)


def test_central_noise_is_added_in_empty_rounds_and_absent_from_observed_updates():
    recorder = RecordingAdversary()
    options = {"rounds": 12, "clients_per_round": 1, "sampling": "poisson"}
    for step in iter_model_changes(
        build_toy_federation(model=build_wide_model, adversary=recorder, defenses=[CENTRAL], **options)
    ):
        assert step.std().item() == pytest.approx(2 * BOUND, rel=0.05)
    assert len(recorder.observations) < 12
    assert all(
        flatten_tensors(update.delta).norm() < 1.001 * BOUND
        for observation in recorder.observations
        for update in observation.updates
    )


@pytest.mark.parametrize(
    ("defense", "sampling", "name"),
    [(LOCAL, "fixed", "epsilon"), (LOCAL, "poisson", "epsilon"), (CENTRAL, "fixed", "epsilon_outsider")],
)
def test_unamplified_epsilon_uses_the_maximum_upload_count_and_twice_the_sensitivity(defense, sampling, name):
    recorder = RecordingAdversary()
    options = {"rounds": 12, "clients_per_round": 2, "sampling": sampling, "dropout": 0.2}
    guarantee = build_toy_federation(adversary=recorder, defenses=[defense], **options).train().guarantees()[name]
    max_upload_count = max(
        sum(client in observation.answered for observation in recorder.observations) for client in range(4)
    )
    assert max_upload_count < 12
    assert (guarantee.epsilon, guarantee.neighbours) == (compute_epsilon(1.0, 1.0, max_upload_count), REPLACE_ONE)


def test_amplification_applies_only_to_an_outsider_and_not_with_an_enclave():
    options = {"rounds": 6, "clients_per_round": 2, "sampling": "poisson"}
    server, outsider = build_toy_federation(defenses=[CENTRAL], **options).train().guarantees().values()
    assert server.epsilon is None
    assert (outsider.epsilon, outsider.neighbours) == (compute_epsilon(2.0, 0.5, 6), ADD_OR_REMOVE_ONE)
    with_enclave = build_toy_federation(defenses=[CENTRAL, Enclave(min_cohort=2)], **options).train().guarantees()
    assert with_enclave["epsilon_outsider"].neighbours == REPLACE_ONE


@pytest.mark.parametrize(
    ("stack", "holds"),
    [
        ([SOTERIA, LOCAL, QUANTIZE, SecureAggregation(min_cohort=2)], True),
        ([LOCAL, SOTERIA], False),
        ([lambda _: type("Unknown", (Defense,), {})(), LOCAL], False),
        ([build_dp_settings("local", 0.0)], False),
        ([SOTERIA, QUANTIZE, CENTRAL, DynamicParticipation(probability=0.5, joins_after=0, leaves_after=None)], True),
        ([CENTRAL, QUANTIZE], False),
        ([CENTRAL, SecureAggregation(min_cohort=2)], False),
        ([Clip(bound=1.0, per_layer=False), Noise(sigma=1.0)], False),
    ],
)
def test_guarantee_holds_only_with_compatible_defenses(stack, holds):
    guarantees = build_toy_federation(defenses=stack).train().guarantees()
    assert any(guarantee.epsilon is not None for guarantee in guarantees.values()) == holds


def test_active_adversary_counts_every_round_and_voids_the_central_guarantee():
    class ActiveAdversary(Adversary):
        interferes = True

    local, central = (
        build_toy_federation(adversary=ActiveAdversary(), defenses=[defense], rounds=8, clients_per_round=1)
        .train()
        .guarantees()
        for defense in (LOCAL, CENTRAL)
    )
    assert local["epsilon"].epsilon == compute_epsilon(1.0, 1.0, 8)
    assert central["epsilon_outsider"].epsilon is None


@for_both_placements
def test_resumed_run_has_the_same_noise_and_guarantees(defense):
    uninterrupted, interrupted, resumed = (
        build_toy_federation(defenses=[defense], rounds=6, clients_per_round=3) for _ in range(3)
    )
    for _ in range(3):
        interrupted.run_round()
    resumed.load_state_dict(round_trip_state(interrupted.state_dict()))
    assert_same_weights(resumed.train(), uninterrupted.train())
    assert resumed.guarantees() == uninterrupted.guarantees()


def test_clipping_and_noise_report_a_null_epsilon():
    result = run_experiment(build_test_experiment(TINY, "attack=none defense=[clip,noise]"))
    assert result.card.metrics["epsilon"].value is None


def test_guarantee_appears_in_json_html_and_terminal_output(tmp_path, capsys):
    overrides = f"{TINY} attack=none logger=none defense=dp defense.dp.placement=central"
    print_summary(run_job(compose(overrides.split()), tmp_path), tmp_path)
    written = json.loads((tmp_path / "result.json").read_text())
    assert written["metrics"]["epsilon"]["value"] is None
    guarantee = written["guarantees"]["epsilon_outsider"]
    assert guarantee["epsilon"] == written["metrics"]["epsilon_outsider"]["value"] > 0
    assert guarantee["delta"] == 1e-5
    for text in ((tmp_path / "report.html").read_text(), " ".join(capsys.readouterr().out.split())):
        assert "No guarantee against the server" in text
        assert guarantee["adversary"] in text
