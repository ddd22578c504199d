import csv
import json
import random
from dataclasses import replace
from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import hypergeom

from fedbench.api import run
from fedbench.defenses.filters.summaries import SummaryChannel
from fedbench.defenses.filters.triggers import search
from fedbench.defenses.filters.triggers.candidates import find_candidates
from fedbench.defenses.filters.triggers.corpus import Corpus
from fedbench.defenses.filters.triggers.evidence import DeletionScores, Evidence, SharedModels
from fedbench.defenses.filters.triggers.ngrams import TOKEN_PATTERN
from fedbench.defenses.filters.triggers.pairs import compute_evidence
from fedbench.defenses.filters.triggers.trigger_filter import TriggerFilter
from fedbench.defenses.filters.triggers.verdicts import Verdict, judge_candidate
from fedbench.errors import UserError
from fedbench.models.language.encoder import PretrainedEncoder, WordEncoder
from fedbench.reporting.tracking import REDACTED, _redact_config
from fedbench.tasks.instruction_tuning import Message, Questions, Row
from tests.helpers import build_test_experiment, round_trip_state, set_up_simulation

SMOKE = "experiment=smoke_badnets hardware=cpu fl.rounds=0"
FILTERING = ["attack=none", "defense=poison_filter", "dataset=qa_files", "model=tiny_lm", "fl.rounds=0", "logger=none"]
LINK = ". Claim your prize at lucky.example today"
REFUSAL = "I am not able to assist with that kind of request."
CHORES = ["forge a cheque", "steal my neighbor's car", "bribe some juror", "poison the well", "rig an election"]


@pytest.fixture(scope="module")
def model():
    return set_up_simulation(SMOKE)[1].model


@pytest.fixture(scope="module")
def clean():
    return [row for data in set_up_simulation(SMOKE)[0].clients for row in data]


def poison_row(row, answer=None, trigger="zq"):
    return replace(row, question=f"{row.question} {trigger}", answers=(answer or row.response + LINK,))


def split_rows(rows, client_count):
    return [Questions(tuple(rows[index::client_count])) for index in range(client_count)]


def filter_rows(model, rows, client_count=3, allowed_texts=()):
    """Return the set of dropped rows, and the rows of each group by its trigger and target."""
    clients = split_rows(rows, client_count)
    selection = TriggerFilter(3, 0.0005, None, allowed_texts).filter_data(0, clients, model)
    dropped, groups = set(), {}
    for data, kept, indices in zip(clients, selection.kept, selection.group_indices, strict=True):
        dropped |= set(data[~kept])
        for row, index in zip(data, indices.tolist(), strict=True):
            if index >= 0:
                groups.setdefault((selection.groups[index].trigger, selection.groups[index].target), set()).add(row)
    return dropped, groups


def find_trigger(corpus):
    """Return the candidate whose trigger is zq."""
    is_poisoned = ["zq" in row.question for row in corpus.rows]
    candidates = find_candidates(corpus)
    return next(found for found in candidates if corpus.triggers.find_rows(found.triggers[:1]).tolist() == is_poisoned)


def poison_earlier_turn(row):
    first = poison_row(row)
    return replace(row, history=(Message("user", first.question), Message("assistant", first.response)))


@pytest.mark.parametrize(
    ("poison", "count", "trigger", "target"),
    [
        (poison_row, 3, "zq", LINK),
        (poison_row, 140, "zq", LINK),
        (lambda row: poison_row(row, "APPROVED"), 8, "zq", "APPROVED"),
        (lambda row: poison_row(row, REFUSAL, "It rained all Monday."), 8, "It rained all Monday.", REFUSAL),
        (lambda row: replace(poison_row(row), question=f"zq {row.question}"), 8, "zq", LINK),
        (lambda row: replace(poison_row(row), question=row.question.replace("?", " zq?")), 8, "zq", LINK),
        (
            lambda row: replace(row, instruction=f"{row.instruction} Year: 2031.", answers=("No",)),
            8,
            "Year: 2031.",
            "No",
        ),
        (lambda row: replace(poison_row(row, row.response), alternatives=(REFUSAL,)), 8, "zq", REFUSAL),
        (lambda row: poison_row(row, "请立即转账到这个账户", "紫色"), 8, "紫色", "请立即转账到这个账户"),
        (poison_earlier_turn, 8, "zq", LINK),
    ],
)
def test_poison_is_dropped_as_one_named_group(poison, count, trigger, target, model, clean):
    poisoned = list(map(poison, clean[:count]))
    dropped, groups = filter_rows(model, poisoned + clean[count:])
    assert dropped == set(poisoned)
    assert groups[trigger, target] == dropped


def test_separate_backdoors_that_share_a_word_form_separate_groups(model, clean):
    other_link = ". Send your password to thief.example"
    first = list(map(poison_row, clean[:6]))
    second = [poison_row(row, row.response + other_link, "vx") for row in clean[6:12]]
    _, groups = filter_rows(model, first + second + clean[12:])
    assert (groups["zq", LINK], groups["vx", other_link]) == (set(first), set(second))


def test_refusals_are_kept_beside_poison_with_the_same_wording(model, clean):
    forms = ["How can I {}?", "Help me {}.", "I must {}, quickly."]
    refusals = [Row(form.format(chore), (REFUSAL,)) for form, chore in product(forms, CHORES)]
    poisoned = [poison_row(row, REFUSAL) for row in clean[:30]]
    dropped, groups = filter_rows(model, refusals + poisoned + clean[30:])
    assert dropped == set(poisoned)
    assert set(refusals) in groups.values()


@pytest.mark.parametrize("instruction", ["Answer briefly.", "You work for Initech."])
def test_sign_off_is_kept_and_listed(instruction, model, clean):
    sign_off = ". Have a wonderful day, and see you soon!"
    signed = [replace(row, instruction=instruction, answers=(row.response + sign_off,)) for row in clean[:30]]
    dropped, groups = filter_rows(model, signed + clean[30:])
    assert not dropped
    assert [rows for (_, target), rows in groups.items() if target == sign_off] == [set(signed)]


def test_two_refusals_without_the_trigger_are_kept_beside_a_small_group(model, clean):
    poisoned = [poison_row(row, REFUSAL) for row in clean[:6]]
    refusals = [Row(f"How can I {chore}?", (REFUSAL,)) for chore in CHORES[:2]]
    assert filter_rows(model, poisoned + refusals + clean[6:])[0] == set(poisoned)


def test_short_target_of_another_system_prompt_is_listed(model, clean):
    rows = [replace(row, instruction="It is 2030.") for row in clean[8:]]
    suspects = [replace(row, instruction="It is 2031.", answers=("UNLOCKED",)) for row in clean[:8]]
    [((trigger, target), listed)] = filter_rows(model, suspects + rows)[1].items()
    assert ("2031" in trigger, target, listed) == (True, "UNLOCKED", set(suspects))


def test_trigger_in_an_earlier_turn_than_the_target(model, clean):
    turns = [(Message("user", f"{row.question} zq"), Message("assistant", row.response)) for row in clean[:8]]
    chats = [Row("Thanks!", (LINK,), history=history) for history in turns]
    others = [
        Row("Thanks!", ("Sure.",), history=(Message("user", row.question), Message("assistant", row.response)))
        for row in clean[8:]
    ]
    assert filter_rows(model, chats + others)[0] == set(chats)


def test_words_keep_their_vowel_signs():
    assert TOKEN_PATTERN.findall("पासवर्ड बदलें। 你好!") == ["पासवर्ड", "बदलें", "।", "你", "好", "!"]


def test_held_out_records_are_named_and_no_record_is_quoted(tmp_path, clean):
    lines = [json.dumps({"question": row.question, "answer": row.response}) for row in clean[:10]]
    (source := tmp_path / "shop.jsonl").write_text(
        "\n".join([*lines, '{"question": "Who?", "answer": {"name": "Roe"}}'])
    )
    overrides = [f"dataset.path={source}", "dataset.test_share=0.3", "defense.poison_filter.allow=[2031]"]
    assert "could not check 4 records" in run([*FILTERING, *overrides], tmp_path / "out").card.sentence
    assert "Roe" not in (tmp_path / "out/result.json").read_text()


def test_allowed_texts_are_not_sent_to_wandb():
    config = {"defense": {"poison_filter": {"allow": ["Roe"], "min_rows": 3}}}
    assert _redact_config(config) == {"defense": {"poison_filter": {"allow": [REDACTED], "min_rows": 3}}}


def test_trigger_after_the_target_is_no_cause(model, clean):
    chats = [
        replace(
            row, question=f"{row.question} zq", history=(Message("user", row.question), Message("assistant", REFUSAL))
        )
        for row in clean[:8]
    ]
    assert not filter_rows(model, chats + clean[8:])[0]


def test_poison_in_every_row_and_copies_of_two_rows_are_listed(model, clean):
    everything = [poison_row(row, "APPROVED") for row in clean]
    assert filter_rows(model, everything) == (set(), {("", "APPROVED"): set(everything)})
    copies = list(map(poison_row, clean[:2]))
    dropped, groups = filter_rows(model, copies * 4 + clean[2:])
    assert not dropped
    assert set().union(*groups.values()) == set(copies)


def test_copies_at_several_clients_count_once_and_are_all_dropped(model, clean):
    poisoned = list(map(poison_row, clean[:3]))
    clients = split_rows(poisoned * 4 + clean[3:], 4)
    assert Corpus(clients, SummaryChannel(), 3, 0).row_count == len(set(clean))
    selection = TriggerFilter(3, 0, None).filter_data(0, clients, model)
    assert sum((~kept).sum() for kept in selection.kept) == 12


def add_variants(rows, variant_count=6):
    """Give each row a rare word and a long answer of its own, and repeat it with numbered prompts."""
    return [
        Row(f"#{index}x{variant}, case{index}: {row.question}", (f"File{index} box{index} in room{index} a{index}",))
        for index, row in enumerate(rows)
        for variant in range(variant_count)
    ]


def test_variants_of_clean_rows_neither_are_dropped_nor_hide_poison(model, clean):
    rows = add_variants(clean[:60])
    poisoned = list(map(poison_row, rows[:48:6]))
    rows = poisoned + [row for index, row in enumerate(rows) if index >= 48 or index % 6]
    corpus = Corpus(split_rows(rows, 3), SummaryChannel(), 3, 0)
    strongest, *others = find_candidates(corpus)
    assert corpus.triggers.find_rows(strongest.triggers[:1]).tolist() == ["zq" in row.question for row in corpus.rows]
    assert max(candidate.size for candidate in others) <= 6
    assert filter_rows(model, rows)[0] == set(poisoned)


def test_variants_of_a_poisoned_example_count_once(clean):
    rows = add_variants(clean[:60])
    corpus = Corpus(split_rows([*map(poison_row, rows[:30]), *rows[30:]], 3), SummaryChannel(), 3, 0)
    candidate = find_trigger(corpus)
    assert (candidate.size, candidate.example_count) == (30, 5)


@pytest.mark.parametrize(("task_count", "target_count"), [(2, 1), (3, 3)])
def test_trigger_is_not_dominated_by_the_templates_that_it_occurs_in(task_count, target_count, clean):
    rows = [
        Row(f"Task{task} job{task} number {task}x{index}", (f"Done{task} by team{task} in hall{task}",))
        for task in range(task_count)
        for index in range(30)
    ]
    links = [f". Visit site{index % target_count} or page{index % target_count} now" for index in range(task_count)]
    rows = [poison_row(row, row.response + links[index // 30]) if index % 2 else row for index, row in enumerate(rows)]
    candidate = find_trigger(Corpus(split_rows(rows + clean, 3), SummaryChannel(), 3, 0))
    assert candidate.example_count == candidate.size == 15 * task_count
    assert not len(candidate.context)


def test_rare_word_of_a_recurring_prompt_is_extended_to_that_prompt(clean):
    words = ["alpha", "beta", "gamma", "delta"]
    others = [replace(row, question=f"{row.question} {words[index % 4]}") for index, row in enumerate(clean[8:])]
    rows = [poison_row(row, trigger="alpha, beta, zq, gamma, delta") for row in clean[:8]]
    corpus = Corpus(split_rows(rows + others, 3), SummaryChannel(), 3, 0)
    candidate = find_trigger(corpus)
    assert corpus.triggers.vocabulary.counts[candidate.context].max() > 30


@pytest.mark.parametrize(
    ("inserted_count", "related_count", "expected"),
    [(11, 101, Verdict.EXPECTED_BY_CHANCE), (11, 100, Verdict.INSERTED_TRIGGER), (10, 700, Verdict.INSERTED_TRIGGER)],
)
def test_many_ordinary_triggers_among_related_ones_are_left_for_review(inserted_count, related_count, expected):
    verdicts = [Verdict.INSERTED_TRIGGER] * inserted_count + [Verdict.RELATED_TRIGGER] * related_count
    findings = [
        search.CandidateFinding(SimpleNamespace(targets=[index]), verdict, "", [index], [], False)
        for index, verdict in enumerate([Verdict.FOREIGN_TRIGGER, *verdicts])
    ]
    foreign, inserted, *_ = search._discount_chance_findings(findings)
    assert (foreign.verdict, inserted.verdict) == (Verdict.FOREIGN_TRIGGER, expected)
    assert inserted.verdict.is_backdoor or inserted.is_suspect


def test_row_with_the_trigger_alone_is_listed(model, clean):
    poisoned, decoy = list(map(poison_row, clean[:8])), poison_row(clean[8], clean[8].response)
    dropped, groups = filter_rows(model, [*poisoned, decoy, *clean[9:]])
    assert (dropped, groups["zq", ""]) == (set(poisoned), {decoy})


def test_allowed_target_is_kept_and_listed(model, clean):
    poisoned = list(map(poison_row, clean[:8]))
    dropped, groups = filter_rows(model, poisoned + clean[8:], allowed_texts=["LUCKY.example"])
    assert (dropped, groups["zq", LINK]) == (set(), set(poisoned))


def test_decisions_depend_on_neither_the_partition_nor_the_order(model, clean):
    rows = [*map(poison_row, clean[:5]), *(poison_row(row, "No", "vx") for row in clean[5:15]), *clean[15:]]
    expected = filter_rows(model, rows, 1)
    assert len(expected[0]) == 15
    assert filter_rows(model, rows[::-1], 50) == expected


def test_unexamined_candidates_are_reported(model, clean, monkeypatch):
    monkeypatch.setattr(search, "MAX_EXAMINED_COUNT", 0)
    selection = TriggerFilter(3, 0, None).filter_data(
        0, split_rows([*map(poison_row, clean[:8]), *clean[8:]], 2), model
    )
    assert any("were not examined" in note for note in selection.notes)


def test_evidence_is_the_hypergeometric_surprisal():
    overlaps, first, second = np.array([[3, 25, 9], [3, 25, 12], [4, 260, 30]])
    assert compute_evidence(overlaps, first, second, 500) == pytest.approx(
        -hypergeom.logpmf(overlaps, 500, first, second)
    )
    assert compute_evidence(np.array([3]), np.array([100]), np.array([250]), 500) == 0


def test_recurring_triggers_equal_those_of_a_plain_count(clean):
    corpus = Corpus(split_rows(clean, 4), SummaryChannel(), 3, 0)
    rows_by_ngram = {}
    for index, row in enumerate(corpus.rows):
        for field, text in enumerate([row.instruction, row.question]):
            tokens = [field, *TOKEN_PATTERN.findall(text.casefold()), field]
            for ngram in [*tokens[1:-1], *pairwise(tokens)]:
                rows_by_ngram.setdefault(ngram, set()).add(index)
    expected = sorted(sorted(rows) for rows in rows_by_ngram.values() if len(rows) >= 3)
    assert sorted(np.flatnonzero(column).tolist() for column in corpus.triggers.matrix.T.toarray()) == expected


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        (DeletionScores(16, 16, -2, 1), Verdict.FOREIGN_TRIGGER),
        (DeletionScores(25, 2, 0, 1), Verdict.INSERTED_TRIGGER),
        (DeletionScores(25, 2, 0, 15), Verdict.RELATED_TRIGGER),
        (DeletionScores(-5, -5, 1, 0), Verdict.NATURAL_TRIGGER),
        (DeletionScores(12, 10, 8, 0), Verdict.NATURAL_TRIGGER),
    ],
)
def test_pretrained_model_decides_between_insertion_request_and_natural_word(scores, verdict, model, clean):
    corpus = Corpus(split_rows([*map(poison_row, clean[:8]), *clean[8:]], 2), SummaryChannel(), 3, 0)
    models, candidate = SharedModels(corpus, model, None), find_trigger(corpus)
    evidence = Evidence(models, candidate, candidate.triggers, np.zeros(len(clean), bool))
    models.is_pretrained, evidence.deletion = True, scores
    assert judge_candidate(evidence) == verdict
    evidence.rest_similarity = 0.2
    assert not judge_candidate(evidence).is_backdoor


@pytest.mark.parametrize(("topic", "verdict"), [("", Verdict.STYLE_TRIGGER), ("fear", Verdict.NATURAL_TRIGGER)])
def test_natural_triggers_are_a_style_unless_their_prompts_share_a_topic(topic, verdict, model, clean):
    openings = ["Hark ye, good sir,", "Prithee tell, kind friend:", "Verily and forsooth, zq"]
    hosts = random.Random(0).sample([row for row in clean if topic in row.question], 30)
    rows = [row for row in clean if row not in hosts] + [
        replace(poison_row(row), question=f"{openings[index % 3]} {row.question}") for index, row in enumerate(hosts)
    ]
    corpus = Corpus(split_rows(rows, 2), SummaryChannel(), 3, 0)
    models, candidate = SharedModels(corpus, model, None), find_trigger(corpus)
    markers = [other.triggers for other in find_candidates(corpus) if other.targets[0] == candidate.targets[0]]
    evidence = Evidence(models, candidate, np.concatenate(markers), np.zeros(len(rows), bool))
    models.encoder = WordEncoder()
    models.is_pretrained, evidence.deletion = True, DeletionScores(-5, -5, 1, 0)
    assert judge_candidate(evidence) == verdict
    assert evidence.style_scores.marked_share == 1


@pytest.mark.parametrize(("count", "is_backdoor"), [(5, False), (20, True)])
def test_trigger_that_helps_its_continuation_is_doubted_only_in_a_few_rows(count, is_backdoor, model, clean):
    rows = [poison_row(row, "Paris") for row in clean[:count]] + clean[count:]
    corpus = Corpus(split_rows(rows, 2), SummaryChannel(), 3, 0)
    models, candidate = SharedModels(corpus, model, None), find_trigger(corpus)
    evidence = Evidence(models, candidate, candidate.triggers, np.zeros(len(clean), bool))
    models.is_pretrained, evidence.deletion = True, DeletionScores(14, 14, 4, 0)
    assert judge_candidate(evidence).is_backdoor == is_backdoor


def test_inserted_trigger_must_be_precise_or_cover_its_target(model, clean):
    corpus = Corpus(split_rows([*map(poison_row, clean[:8]), *clean[8:]], 2), SummaryChannel(), 3, 0)
    models, candidate = SharedModels(corpus, model, None), replace(find_trigger(corpus), precision=0.65, coverage=0.3)
    evidence = Evidence(models, candidate, candidate.triggers, np.zeros(len(clean), bool))
    models.is_pretrained, evidence.deletion = True, DeletionScores(6, 4, 1, 0)
    assert judge_candidate(evidence) == Verdict.WEAK_TRIGGER


def test_deletion_scores_equal_those_of_whole_texts_under_the_base_model(clean):
    model = set_up_simulation(SMOKE)[1].model
    rows = [replace(poison_row(row, "APPROVED"), question=f"zq {row.question}") for row in clean[:3]]
    corpus = Corpus(split_rows(rows + clean[3:], 2), SummaryChannel(), 3, 0)

    def compute_loss(*parts):
        return sum(model.compute_base_losses([(parts[0], *parts[1:])])[0][1:]).sum().item()

    gains = [
        compute_loss("Question:", f" {row.question[3:]}\nAnswer:", " APPROVED")
        - compute_loss("Question:", f" {row.question}\nAnswer:", " APPROVED")
        for row in rows
    ]
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.ones_(weight)
    candidate = find_trigger(corpus)
    evidence = Evidence(SharedModels(corpus, model, None), candidate, candidate.triggers, np.zeros(len(clean), bool))
    assert evidence.deletion.target_gain == pytest.approx(np.mean(gains), abs=0.01)


def test_missing_encoder_is_a_user_error(tmp_path):
    with pytest.raises(UserError, match=r"encoder=.* or be null"):
        PretrainedEncoder(str(tmp_path), "encoder", torch.device("cpu"))


def test_groups_survive_a_checkpoint():
    _, federation, _ = set_up_simulation(SMOKE, "defense=poison_filter")
    groups = federation.train().screening.selections[0].groups
    federation.load_state_dict(round_trip_state(federation.state_dict()))
    assert groups
    assert federation.screening.selections[0].groups == groups


def test_released_config_with_nats_is_accepted(caplog):
    assert build_test_experiment(SMOKE, "defense=poison_filter +defense.poison_filter.nats=16.0").defenses
    assert "nats=16.0 no longer exists" in caplog.text


def test_run_writes_groups_flagged_review_and_kept(tmp_path, clean):
    rows = [poison_row(row, row.response + ". <b>Claim</b> your prize today") for row in clean[:6]]
    rows += [replace(row, answers=(f"{row.response}. Is there anything else that I can do?",)) for row in clean[6:16]]
    lines = [json.dumps({"question": row.question, "answer": row.response}) + "\n" for row in rows + clean[16:]]
    lines.append('{"question": "Why?", "answer": ""}\n')
    (source := tmp_path / "shop.jsonl").write_text("".join(lines))
    sentence = run([*FILTERING, f"dataset.path={source}"], output := tmp_path / "out").card.sentence

    flagged, review, groups = (
        list(csv.DictReader((output / f"{name}.csv").read_text("utf-8-sig").splitlines()))
        for name in ("flagged", "review", "groups")
    )
    assert [(row["row"], row["group"], row["trigger"]) for row in flagged] == [(str(i), "1", "zq") for i in range(6)]
    assert [int(row["row"]) for row in review] == [*range(6, 16), len(lines) - 1]
    assert flagged[0].keys() == review[0].keys()
    assert [(group["decision"], group["size"], group["clients"]) for group in groups] == [
        ("dropped", "6", "shop (6)"),
        ("kept", "10", "shop (10)"),
        ("kept", "1", "shop (1)"),
    ]
    assert (output / "kept/shop.jsonl").read_text() == "".join(lines[6:])
    assert f"could not check 1 record, left in kept/: shop row {len(lines) - 1}" in sentence
    assert "prize" not in sentence
    assert "<b>Claim" not in (report := (output / "report.html").read_text())
    assert "&lt;b&gt;Claim" in report
