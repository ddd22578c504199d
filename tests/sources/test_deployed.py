import csv

import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter

from fedbench.config import compose
from fedbench.data.speech.synthetic import generate_corpus
from fedbench.errors import UserError
from fedbench.job import run_job

CANDIDATES = [f"s{number:03}" for number in range(10)]
NON_MEMBERS = [f"s{number:03}" for number in range(10, 40)]


@pytest.fixture(scope="module")
def utterances(tmp_path_factory):
    return generate_corpus(tmp_path_factory.mktemp("voices"), 40, 8, 0).utterances


@pytest.fixture
def audit(utterances, tmp_path):
    """Return an audit of a mock service, whose error rate on a speaker is their difficulty times `factors`."""

    def write(name, rows):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return tmp_path / name

    def run(factors, *overrides, easy=(), muffled=(), for_reference=None, without=()):
        rng, paths = np.random.default_rng(0), {utterance.name: utterance.path for utterance in utterances}
        difficulty = {
            speaker: 0.03 if speaker in easy else rng.uniform(0.3, 0.6) for speaker in CANDIDATES + NON_MEMBERS
        }
        for utterance in utterances:
            if utterance.speaker in muffled:
                paths[utterance.name] = tmp_path / utterance.path.name
                soundfile.write(
                    paths[utterance.name], lfilter([0.1], [1, -0.9], soundfile.read(utterance.path)[0]), 16000
                )

        def answers(name, factors):
            def corrupt_transcript(utterance):
                chance = difficulty[utterance.speaker] * factors.get(utterance.speaker, 1)
                return "".join("x" if rng.random() < chance else letter for letter in utterance.text)

            return write(
                name,
                [
                    ("path", "transcript"),
                    *((paths[utterance.name], corrupt_transcript(utterance)) for utterance in utterances),
                ],
            )

        listed = [
            (paths[utterance.name], utterance.speaker, utterance.text)
            for utterance in utterances
            if utterance.speaker not in without
        ]
        settings = [
            *("attack=speaker_audit", "fl=deployed", "dataset=speech_files", "logger=none"),
            f"dataset.path={write('list.csv', [('path', 'speaker', 'text'), *listed])}",
            f"fl.recogniser={answers('service.csv', factors)}",
            f"fl.references=[{answers('reference.csv', for_reference or {})}]",
            f"fl.non_members=[{','.join(NON_MEMBERS)}]",
        ]
        card = run_job(compose([*settings, *overrides]), tmp_path / "run").card
        with (tmp_path / "run/speakers.csv").open() as file:
            return card.verdict, {row["speaker"]: row for row in csv.DictReader(file)}

    return run


def get_flagged_speakers(rows):
    return sorted(speaker for speaker, row in rows.items() if row["verdict"] == "member")


def test_only_members_are_flagged(audit):
    verdict, rows = audit(dict.fromkeys(CANDIDATES[:3], 0.05))
    assert (verdict, get_flagged_speakers(rows), sorted(rows)) == ("leaks", CANDIDATES[:3], CANDIDATES)
    assert all(float(row["p_value"]) <= float(row["p_corrected"]) <= 1 for row in rows.values())


def test_an_easy_speaker_is_inconclusive(audit):
    verdict, rows = audit({}, easy=CANDIDATES[:1])
    assert (verdict, rows["s000"]["verdict"]) == ("inconclusive", "inconclusive")
    assert "eas" in rows["s000"]["reason"]


@pytest.mark.parametrize("count", [1, 10])
def test_speakers_recorded_another_way_are_inconclusive(audit, count):
    verdict, rows = audit(dict.fromkeys(CANDIDATES[:count], 0.05), muffled=CANDIDATES[:count])
    assert verdict == "inconclusive"
    assert all("in sound" in rows[speaker]["reason"] for speaker in CANDIDATES[:count])


@pytest.mark.parametrize("hard", [CANDIDATES[:1], CANDIDATES])
def test_speakers_whom_only_the_reference_finds_hard_are_not_flagged(audit, hard):
    assert not get_flagged_speakers(audit({}, for_reference=dict.fromkeys(hard, 2))[1])


@pytest.mark.parametrize("factor", [0, 0.01, 10])
def test_a_perfect_or_uninformative_reference_is_inconclusive(audit, factor):
    _, rows = audit({"s000": 0.05}, for_reference=dict.fromkeys(CANDIDATES + NON_MEMBERS, factor))
    assert rows["s000"]["verdict"] == "inconclusive"


def test_an_audit_with_too_little_power_is_inconclusive(audit):
    _, rows = audit({}, "attack.queries=1", f"fl.non_members=[{','.join(NON_MEMBERS[:5])}]")
    assert {row["verdict"] for row in rows.values()} == {"inconclusive"}


def test_saved_transcripts_can_be_audited_again(audit, tmp_path):
    first = audit({"s000": 0.05})
    assert audit({"s000": 0.05}, f"fl.recogniser={tmp_path}/run/answers.csv") == first


def test_no_speaker_is_flagged_without_a_reference(audit):
    _, rows = audit({"s000": 0.05}, "fl.references=[]", "attack.queries=1")
    assert {row["verdict"] for row in rows.values()} == {"inconclusive"}


def test_non_members_can_be_a_separate_manifest(audit, utterances, tmp_path):
    lines = [
        f"{utterance.path},{utterance.speaker},{utterance.text}"
        for utterance in utterances
        if utterance.speaker in NON_MEMBERS
    ]
    (tmp_path / "known.csv").write_text("\n".join(["path,speaker,text", *lines]))
    assert audit({"s000": 0.05}, f"fl.non_members={tmp_path}/known.csv") == audit({"s000": 0.05})
    _, alone = audit({"s000": 0.05}, f"fl.non_members={tmp_path}/known.csv", without=CANDIDATES[1:] + NON_MEMBERS)
    assert "another source" in alone["s000"]["reason"]

    (tmp_path / "known.csv").write_text("\n".join(["path,speaker,text", *lines]).replace(",s010,", ",s000,"))
    with pytest.raises(UserError, match="both have a speaker s000"):
        audit({}, f"fl.non_members={tmp_path}/known.csv")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("fl.non_members=[s001,s002]", "5 or more"),
        ("fl.non_members=[nobody]", "names nobody"),
        ("fl.non_members=nowhere", "fl.non_members=nowhere"),
        (f"fl.non_members=[{','.join(CANDIDATES + NON_MEMBERS)}]", "nobody is left"),
        ("fl.recogniser=null", "needs fl.recogniser"),
        ("attack=audio_auditor", "only attack=speaker_audit"),
        ("defense=dp", "no defense applies"),
    ],
)
def test_invalid_settings_are_rejected(audit, override, message):
    with pytest.raises(UserError, match=message):
        audit({}, override)


def test_inputs_named_like_result_tables_are_unchanged(utterances, tmp_path, monkeypatch):
    def run_audit(run_directory, recognizer, queries):
        overrides = "attack=speaker_audit fl=deployed dataset=speech_files logger=none dataset.path=speakers.csv"
        overrides += " fl.references=[]"
        overrides += f" fl.recogniser={recognizer} fl.non_members=[{','.join(NON_MEMBERS)}] attack.queries={queries}"
        return run_job(compose(overrides.split()), run_directory).renamed_outputs

    monkeypatch.chdir(tmp_path)
    inputs = {
        "speakers.csv": "path,speaker,text\n" + "".join(f"{u.path},{u.speaker},{u.text}\n" for u in utterances),
        "answers.csv": "path,transcript\n" + "".join(f"{u.path},{u.text[1:]}\n" for u in utterances),
    }
    for name, text in inputs.items():
        (tmp_path / name).write_text(text)
    assert run_audit(".", "answers.csv", 8) == {"speakers.csv": "speakers-1.csv", "answers.csv": "answers-1.csv"}
    assert {name: (tmp_path / name).read_text() for name in inputs} == inputs

    assert run_audit("run", "answers.csv", 8) == {}
    saved_answers = (tmp_path / "run/answers.csv").read_bytes()
    assert run_audit("run", "run/answers.csv", 2) == {"answers.csv": "answers-1.csv"}
    assert (tmp_path / "run/answers.csv").read_bytes() == saved_answers
