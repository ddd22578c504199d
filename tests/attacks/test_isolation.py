"""An attack cannot reach, through what it is given, any access that it has not declared."""

import gc
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch

from fedbench import Attack, Failure, Streams, ThreatModel, UserError, compose, run_experiment, run_job
from fedbench._internal.catalog import list_shipped_options
from fedbench.attacks.isolation import build_attack
from fedbench.attacks.threat_model import PASSIVE_SERVER
from fedbench.defenses.settings import Noise
from fedbench.federation.rounds import Federation
from fedbench.sources.simulation import SimulationSource
from tests.helpers import TINY, RecordingAdversary, build_test_experiment

SETUP = f"{TINY} model=mlp attack=none"


class Spy(Attack):
    """Keeps everything that it is given."""

    def __init__(self, knowledge, received):
        super().__init__(knowledge)
        self.received = received
        received.append(knowledge)

    def watches(self, round):
        return True

    def observe(self, observation):
        self.received.append(observation)

    def declare_scope(self, defenses):
        self.received.append(defenses)
        return super().declare_scope(defenses)

    def conclude(self, model):
        self.received.append(model)
        return Failure("it only collects")


def run_with(attack, *overrides):
    return run_experiment(replace(build_test_experiment(SETUP, *overrides), attack=attack))


def find_reachable_objects(roots):
    """Follow attributes, containers and closures, but not classes, modules or a function's globals."""
    reachable, pending = {}, list(roots)
    while pending:
        item = pending.pop()
        if id(item) not in reachable and not isinstance(item, type | ModuleType):
            reachable[id(item)] = item
            pending += list(item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
    return list(reachable.values())


def test_the_defenses_parameters_and_random_streams_are_unreachable():
    run_with(partial(Spy, received=(received := [])), "defense=noise defense.noise.sigma=0.0123")
    reachable = find_reachable_objects(received)
    assert not [item for item in reachable if isinstance(item, Noise | Federation) or str(item) == "0.0123"]
    assert [item for item in reachable if isinstance(item, Streams)] == [received[0].streams]


def test_an_attack_that_declares_it_knows_the_defense():
    class InformedSpy(Spy):
        threat_model = replace(PASSIVE_SERVER, knows_defense=True)

    run_with(partial(InformedSpy, received=(received := [])), "defense=noise defense.noise.sigma=0.0123")
    assert [defense.sigma for defense in received[0].defenses] == [0.0123]


@pytest.mark.parametrize("defense", ["noise", "dp defense.dp.placement=local", "dp defense.dp.placement=central"])
def test_the_seed_does_not_give_the_noise(defense):
    def train_one_round(scenario):
        federation = Federation(scenario, source.fabric, RecordingAdversary())
        federation.run_round()
        return torch.nn.utils.parameters_to_vector(federation.model.parameters())

    def extract_noise(scenario):
        return train_one_round(scenario) - train_one_round(replace(scenario, defenses=()))

    built = build_test_experiment(SETUP, f"defense={defense}")
    scenario = (source := SimulationSource(built, built.fl)).federation.scenario
    # The attack knows the seed and every setting, and simulates the federation on public data.
    simulated = replace(scenario, clients=[source.population.public[torch.arange(12)]] * 4)
    noise = extract_noise(scenario)
    assert noise.equal(extract_noise(scenario))
    assert torch.cosine_similarity(noise, extract_noise(simulated), dim=0).abs() < 0.05


def test_the_cache_and_checkpoint_directories_hold_nothing_private(tmp_path, monkeypatch):
    def list_visible_files(knowledge, model=None):
        directories = (knowledge.cache, knowledge.checkpoints.directory)
        return [path for directory in directories for path in directory.rglob("*")]

    (cache := tmp_path / "cache").mkdir()
    (cache / "decoded_private_images").touch()
    visible, original = [], Attack.conclude

    def inspect_files(attack, model):
        visible.extend(list_visible_files(attack.knowledge))
        assert list(tmp_path.glob("run/.fedbench-checkpoints/*/rounds.*"))
        return original(attack, model)

    monkeypatch.setattr(Attack, "conclude", inspect_files)
    run_job(compose(f"{SETUP} logger=none cache_dir={cache} hardware.checkpoint_seconds=0".split()), tmp_path / "run")
    assert visible == []


def test_what_one_attack_derives_from_private_data_is_cached_apart():
    built = build_test_experiment(SETUP)
    available = SimulationSource(built, built.fl).get_available_knowledge()
    public, private = (ThreatModel(supplies_data=flag).build_knowledge(available).cache for flag in (False, True))
    assert not private.is_relative_to(public)


def test_an_attack_can_write_to_its_cache_directory(tmp_path):
    received = []
    run_with(partial(Spy, received=received), f"cache_dir={tmp_path}")
    assert received[0].cache.is_dir() and received[0].cache.is_relative_to(tmp_path)


def test_public_samples_share_no_storage_with_private_ones():
    built = build_test_experiment("experiment=smoke_speaker_audit")
    available = SimulationSource(built, built.fl).get_available_knowledge()
    knowledge = build_attack(Attack, available)[0].knowledge
    assert knowledge.target_samples is None
    features = [recording.features for recording in knowledge.public.recordings]
    assert [tensor.untyped_storage().nbytes() for tensor in features] == [tensor.nbytes for tensor in features]


def test_altering_the_final_model_does_not_change_its_accuracy():
    class Vandal(Attack):
        def conclude(self, model):
            for parameter in model.parameters():
                parameter.detach().zero_()
            return super().conclude(model)

    assert run_with(Vandal).card.metrics["accuracy"] == run_with(Attack).card.metrics["accuracy"]


@pytest.mark.parametrize(
    ("attributes", "capability"),
    [
        ({"poisons": True, "poison": pytest.fail}, "supplies_data"),
        ({"threat_model": ThreatModel(), "watches": pytest.fail}, "observes_updates"),
        ({"threat_model": ThreatModel(), "takes_captures": True}, "observes_updates"),
        ({"threat_model": PASSIVE_SERVER, "route": pytest.fail}, "routes_models"),
        ({"threat_model": PASSIVE_SERVER, "controls": frozenset({0})}, "controls_clients"),
    ],
)
def test_an_undeclared_role_is_refused(attributes, capability):
    with pytest.raises(UserError, match=rf"ThreatModel\({capability}=True"):
        run_with(type("Undeclared", (Attack,), attributes))


def test_a_role_that_is_assumed_during_training_has_no_effect():
    class EscalatingAttack(Spy):
        def observe(self, observation):
            self.controls = frozenset(range(4))

        def local_data(self, *arguments):
            pytest.fail("got a client's data")

    assert not run_with(partial(EscalatingAttack, received=[])).threat_model.controls_clients


def test_every_shipped_attack_declares_a_threat_model():
    for name in list_shipped_options()["attack"].keys() - {"none"}:
        assert build_test_experiment(f"attack={name}").attack.threat_model.capabilities, name


def test_the_report_and_the_result_state_the_threat_model(tmp_path):
    run_job(compose(["experiment=smoke_inversion", "attack.steps=1", "attack.victims=1", "logger=none"]), tmp_path)
    assert f"Threat model: {PASSIVE_SERVER.describe()}" in Path(tmp_path, "report.html").read_text()
    assert json.loads((tmp_path / "result.json").read_text())["threat_model"]["observes_updates"]
