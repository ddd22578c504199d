import logging
import math
import re
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from sklearn.ensemble import RandomForestClassifier

from fedbench._internal.cache import compute_fingerprint
from fedbench.attacks.speaker import session
from fedbench.attacks.speaker.base import QueryBatch
from fedbench.attacks.speaker.calibrated import CalibratedAuditor
from fedbench.attacks.speaker.published import ControlAuditor, ForestAuditor
from fedbench.attacks.speaker.recognizers import split_public_speakers
from fedbench.config import compose
from fedbench.errors import UserError
from fedbench.experiment import run_experiment
from fedbench.job import run_job
from fedbench.tasks.speech import Recording, Speech
from fedbench.tasks.transcripts import Answer
from tests.helpers import build_test_experiment, set_up_simulation

SMOKE = "experiment=smoke_speaker_audit hardware=cpu"
SMALL = f"{SMOKE} fl.rounds=1 dataset.speakers=16 dataset.recordings=3 fl.clients=4"


@pytest.fixture
def small_auditors(monkeypatch):
    """Shrink the auditors' training, for tests that do not measure their accuracy."""
    monkeypatch.setattr(session, "TRAINING_BAGS_PER_CLASS", 20)
    monkeypatch.setattr(ForestAuditor, "classifier_type", staticmethod(partial(RandomForestClassifier, 5)))


def test_speaker_groups_are_disjoint():
    population, _, attack = set_up_simulation(SMOKE)
    split = split_public_speakers(attack.knowledge, 4)
    members, non_members = (
        set(Speech.join(population.clients).group_by_speaker()),
        set(population.test.group_by_speaker()),
    )
    groups = [members, non_members, set(split.non_members), set(split.members[0]), set(split.members[1])]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 40
    assert set(split.members[2] + split.members[3]) == groups[3] | groups[4]
    assert split.members[:2] == split_public_speakers(attack.knowledge, 2).members
    assert population.member_ids == members
    assert attack.candidates == sorted(members | non_members)


@pytest.mark.parametrize("recordings", ["trained", "unseen"])
def test_trained_and_unseen_recordings_are_never_mixed(recordings):
    population, _, attack = set_up_simulation(SMOKE, f"attack.recordings={recordings}")
    trained = {compute_fingerprint([each.features]) for client in population.clients for each in client.recordings}
    indices = attack.queryable
    queried = {
        compute_fingerprint([attack.speech.recordings[index].features])
        for speaker in attack.candidates
        for index in indices[speaker]
    }
    assert trained <= queried if recordings == "trained" else not trained & queried
    assert len({len(indices[speaker]) for speaker in attack.candidates}) == 1


@pytest.mark.parametrize(
    ("auditor", "other", "is_different"),
    [
        (ControlAuditor(), Answer("ka", 0.1), False),
        (ForestAuditor(), Answer("ma", 0.1), False),
        (CalibratedAuditor(uses_confidence=False), Answer("ma", 0.1), False),
        (CalibratedAuditor(), Answer("ma", 0.1), True),
        (ForestAuditor(), Answer("ka", 0.9), True),
    ],
)
def test_auditor_features_depend_only_on_permitted_outputs(auditor, other, is_different):
    speech = Speech([Recording("speaker", text, torch.zeros(50, 4), 0.5) for text in ("ma", "ka mi", "")])
    rows = [
        auditor.extract_features(QueryBatch(speech, [answer] * len(speech))) for answer in (Answer("ma", 0.9), other)
    ]
    assert np.array_equal(*rows, equal_nan=True) != is_different


@pytest.mark.parametrize("attack", ["speaker_audit", "audio_auditor", "audio_auditor_2021"])
def test_each_auditor_detects_members_of_an_overfitted_recognizer(attack):
    card = run_experiment(build_test_experiment(SMOKE, f"attack={attack}")).card
    assert card.metrics["cer_trained"].value < card.metrics["cer"].value / 2
    assert card.metrics["auc"].value > 0.8
    assert card.metrics["tpr_at_1_fpr"].value is None
    assert "unresolvable" in card.sentence
    assert "memorized" in card.sentence


def test_shadow_cache_key_covers_every_training_input(small_auditors, caplog, tmp_path):
    caplog.set_level(logging.INFO)

    def run(*overrides):
        caplog.clear()
        card = run_experiment(build_test_experiment(SMALL, f"cache_dir={tmp_path} fl=fedadam", *overrides)).card
        return card, len(re.findall("Restored .* shadow", caplog.text))

    (cold, misses), (warm, hits) = run(), run()
    assert (misses, hits) == (0, 2)
    assert (cold.metrics, cold.tables) == (warm.metrics, warm.tables)
    assert run("attack=audio_auditor attack.recordings=unseen attack.queries=1")[1] == 2
    for change in (
        "seed=1",
        "dataset.withheld=0.6",
        "model.dropout=0.3",
        "defense=dp",
        "defense=dp defense.dp.bound=1",
    ):
        card, hits = run(change)
        assert hits == 0, change
    assert card.metrics["epsilon"].value > 0
    assert card.metrics["wer_increase"].value is not None


@pytest.mark.parametrize(
    ("study", "values"),
    [
        ("queries attack.study.values=[1,2,9]", ["1", "2"]),
        ("speakers attack.study.values=[50,100]", ["4", "9"]),
        ("shadows attack.study.values=[2,3]", ["2", "3"]),
        ("transfer", ["conv_ctc", "lstm_ctc", "gru_ctc"]),
    ],
)
def test_study_writes_a_table_and_plots(study, values, small_auditors, tmp_path):
    small = SMALL.replace(SMOKE, "dataset=synthetic_speech model.width=16 attack.study.repeats=2 logger=none")
    card = run_job(compose(f"experiment=study_{study} {small}".split()), tmp_path).card
    assert [str(row[1]) for row in card.tables[0].rows if row[0] == "audio_auditor"] == values
    assert ("scaled" in card.sentence) == study.startswith("speakers")
    assert (tmp_path / "report.html").read_text().count("image/svg") >= 10
    assert (tmp_path / "study.csv").exists()


@pytest.fixture
def degenerate_dataset(tmp_path):
    """Silence, no samples at all, empty texts, and speakers with one recording."""
    rng, lines = np.random.default_rng(0), ["path,speaker,text"]
    sounds = [np.zeros(8000), np.zeros(0), rng.normal(0, 0.1, 100), rng.normal(0, 0.1, 9000)]
    for speaker in range(14):
        for number in range(1 if speaker % 2 else 3):
            soundfile.write(tmp_path / f"{speaker}_{number}.wav", sounds[(speaker + number) % 4], 16000)
            lines.append(f"{speaker}_{number}.wav,{speaker},{['', 'é!', 'far too long to fit in it'][speaker % 3]}")
    (tmp_path / "list.csv").write_text("\n".join(lines), encoding="utf-8")
    return f"dataset=speech_files dataset.path={tmp_path} model.width=16 fl.rounds=1"


@pytest.mark.parametrize("attack", ["speaker_audit", "audio_auditor", "audio_auditor_2021"])
def test_degenerate_recordings_give_finite_results(degenerate_dataset, attack, small_auditors):
    card = run_experiment(build_test_experiment(f"attack={attack}", degenerate_dataset)).card
    assert all(math.isfinite(card.metrics[name].value) for name in ("auc", "balanced_accuracy", "wer", "cer"))
    assert all(math.isfinite(cell) for row in card.tables[0].rows for cell in row[2:] if cell is not None)


def test_error_names_a_file_that_became_unreadable_after_caching(degenerate_dataset, tmp_path):
    set_up_simulation("attack=speaker_audit", degenerate_dataset)
    (tmp_path / "4_1.wav").write_text("not sound")
    with pytest.raises(UserError, match=r"4_1\.wav"):
        set_up_simulation("attack=speaker_audit", degenerate_dataset)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.recordings=1 attack.recordings=unseen", "two recordings or more"),
        ("dataset.speakers=8", "has 8 speakers"),
        ("model=mlp", "holds speech"),
    ],
)
def test_invalid_config_is_rejected_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        set_up_simulation("attack=speaker_audit dataset=synthetic_speech", overrides)


def test_defended_audit_runs_on_an_undefended_surrogate(small_auditors):
    _, federation, attack = set_up_simulation(SMALL, "fl=fedadam defense=clip")
    findings = attack.conclude(federation.model)
    output, is_member = findings.run_on_surrogate()
    assert len(output.scores) == len(is_member) > is_member.sum() > 0
