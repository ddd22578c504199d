"""A sweep recommends only a usable defense under which the strongest attack found no leak."""

import pytest

from fedbench.sweeps import tables
from fedbench.sweeps.cells import build_cells
from fedbench.sweeps.defense_summary import find_pareto_front, recommend_defense, summarize_defenses
from fedbench.sweeps.leakage import compute_leakage, get_objective
from fedbench.sweeps.report import write_sweep_report
from fedbench.sweeps.runs import read_runs
from tests.helpers import read_summary
from tests.sweeps.test_report import STRONGEST, build_metric, store_result

BASELINE = {"leak": None, "limitation": "it is a baseline"}
UNADAPTED = STRONGEST | {"limitation": "it did not adapt"}
INVERSION = {"_target_": "fedbench.attacks.inversion.settings.Inversion", "steps": 100}
NOISE = {"noise": {"_target_": "fedbench.defenses.settings.Noise"}}


def store_run(directory, attack, sigma, verdict, scope=STRONGEST, accuracy=0.9, decibels=None, **options):
    decibels = (8 if verdict == "leaks" else 0.1) if decibels is None else decibels
    metrics = {
        "psnr": build_metric(10 + decibels, 10),
        "psnr_advantage": build_metric(decibels),
        "accuracy": build_metric(accuracy, 0.1),
    }
    store_result(directory, attack, sigma, verdict=verdict, scope=scope, **options, **metrics)


def get_summaries(directory):
    return summarize_defenses(build_cells(read_runs(directory)))


def get_front(directory):
    return [summary.defense for summary in find_pareto_front(get_summaries(directory))]


def test_neither_a_model_at_chance_nor_an_undecided_defense_is_recommended(tmp_path):
    store_run(tmp_path, "a", None, "leaks")
    store_run(tmp_path, "a", 0.1, "leaks", accuracy=0.89)
    store_run(tmp_path, "a", 1, "inconclusive", UNADAPTED)
    store_run(tmp_path, "a", 10, "no_leak_found", accuracy=0.13)
    (sentence,) = recommend_defense(get_summaries(tmp_path))
    assert sentence.startswith("No defense is recommended.")
    assert "(accuracy 0.130)" in sentence
    assert "noise sigma=1 (a: inconclusive, as it did not adapt)" in sentence
    assert get_front(tmp_path) == ["none"]

    store_run(tmp_path, "a", 3, "no_leak_found", accuracy=0.6)
    choice, weakest = recommend_defense(get_summaries(tmp_path))
    assert choice.startswith("Use noise sigma=3:")
    assert choice.endswith("This excludes only the recovery of images.")
    assert weakest.startswith("The weakest setting with no leak found is noise sigma=3.")
    assert get_front(tmp_path) == ["none", "noise sigma=3"]


@pytest.mark.parametrize(
    ("metrics", "is_recommended"),
    [
        ({"cer": build_metric(0.97, 1)}, False),
        ({"cer": build_metric(0.4, 1)}, True),
        ({"clean_accuracy": build_metric(0.0, 0.6)}, False),
        ({"clean_accuracy": build_metric(0.05, 0.06)}, True),
    ],
)
def test_a_recognizer_or_language_model_must_have_learned_too(metrics, is_recommended, tmp_path):
    store_result(tmp_path, sigma=1, verdict="no_leak_found", **metrics)
    assert recommend_defense(get_summaries(tmp_path))[0].startswith("Use ") == is_recommended


@pytest.mark.parametrize("undefended", ["leaks", "inconclusive"])
def test_a_failed_baseline_neither_blocks_nor_replaces_the_strongest_attack(undefended, tmp_path):
    store_run(tmp_path, "weak", None, undefended, BASELINE)
    store_run(tmp_path, "weak", 1, "inconclusive", BASELINE, decibels=-6.6)
    assert not recommend_defense(get_summaries(tmp_path))[0].startswith("Use ")
    store_run(tmp_path, "a", None, "leaks")
    store_run(tmp_path, "a", 1, "no_leak_found")
    summaries = get_summaries(tmp_path)
    assert (summaries[1].worst.attack, summaries[1].verdict) == ("a", "no_leak_found")
    assert recommend_defense(summaries)[0].startswith("Use noise:")

    store_run(tmp_path, "weak", 1, "leaks", BASELINE, seed=1)
    assert get_summaries(tmp_path)[1].verdict == "leaks"


def test_an_attack_that_fails_undefended_is_no_evidence(tmp_path):
    for sigma in (None, 1):
        store_run(tmp_path, "failing", sigma, "inconclusive", decibels=-6.6)
    assert [row[2:4] for row in tables.build_defense_table(get_summaries(tmp_path)).rows] == [("-", "-")] * 2
    store_run(tmp_path, "a", None, "leaks")
    store_run(tmp_path, "a", 1, "no_leak_found")
    assert [summary.worst.attack for summary in get_summaries(tmp_path)] == ["a", "a"]


def test_leakage_below_the_control_is_zero_but_the_objective_is_negative():
    metrics = {"psnr": build_metric(5), "psnr_advantage": build_metric(-6.6)}
    assert compute_leakage({"metrics": metrics}) == 0
    assert get_objective({"metrics": metrics}, "leakage") < -3


@pytest.mark.parametrize(
    ("scope", "link_accuracy", "verdict"),
    [
        (STRONGEST, 0.5, "no_leak_found"),
        (STRONGEST, 0.9, "inconclusive"),
        (BASELINE, 0.5, "inconclusive"),
        (UNADAPTED, 0.5, "inconclusive"),
        (None, 0.5, "inconclusive"),
    ],
)
def test_pooling_over_seeds_follows_the_scope(scope, link_accuracy, verdict, tmp_path):
    rates = {
        "victim_rate": build_metric(0.1, 0.1),
        "exposed": build_metric(0, 0),
        "link_accuracy": build_metric(link_accuracy, 0.5),
    }
    store_result(tmp_path, scope=scope, **rates)
    for seed in range(3):
        store_result(tmp_path, sigma=1, seed=seed, verdict="inconclusive", scope=scope, **rates)
    assert build_cells(read_runs(tmp_path))[-1].verdict == verdict


@pytest.mark.parametrize(
    ("attack", "defense", "is_recommended"),
    [
        (INVERSION, NOISE, True),
        (INVERSION | {"steps": 1}, NOISE, False),
        (INVERSION, {"flip": {"_target_": "flip.Flip"}}, False),
        (INVERSION, NOISE | {"sparsify": {"_target_": "fedbench.defenses.settings.Sparsify"}}, False),
        ({"_target_": "fedbench.attacks.inversion.settings.PixelSearch", "steps": 300}, NOISE, False),
        ({"_target_": "descent.Descent", "steps": 300}, NOISE, False),
    ],
)
def test_a_missing_scope_is_inferred_from_the_config(attack, defense, is_recommended, tmp_path, capsys):
    store_run(tmp_path, "a", None, "leaks", None, extra_config={"attack": attack})
    store_run(tmp_path, "a", None, "no_leak_found", None, extra_config={"attack": attack, "defense": defense})
    write_sweep_report(tmp_path)
    assert (": Use " in capsys.readouterr().out) == is_recommended
    assert read_summary(tmp_path)[1]["verdict"] == ("no_leak_found" if is_recommended else "inconclusive")
