import json
from itertools import product

import numpy as np
import pytest
from scipy import stats

from fedbench.errors import UserError
from fedbench.evaluation.figures import Table
from fedbench.reporting.table_formats import render_latex, render_markdown
from fedbench.sweeps.cells import build_cells
from fedbench.sweeps.defense_summary import find_pareto_front, recommend_defense, summarize_defenses
from fedbench.sweeps.leakage import compute_leakage
from fedbench.sweeps.report import write_sweep_report
from fedbench.sweeps.runs import read_runs
from tests.helpers import read_summary

STRONGEST = {"leak": "the recovery of images", "limitation": None}


def build_metric(value, control=None):
    return {"value": value, "low": None, "high": None, "n": 1, "control": control}


def store_result(
    directory,
    attack="a",
    sigma=None,
    seed=0,
    verdict="leaks",
    status="ok",
    extra_config=None,
    scope=STRONGEST,
    **metrics,
):
    origin = {"choices": {"attack": attack, "dataset": "digits"}, "changed": ["seed", "defense.noise.sigma"]}
    defense = {} if sigma is None else {"noise": {"sigma": sigma}}
    config = {"seed": seed, "attack": {"_target_": attack}, "defense": defense, "origin": origin} | (extra_config or {})
    outcome = {"format": 1, "status": status, "verdict": verdict, "metrics": metrics, "config": config}
    outcome |= {"scope": scope} if scope else {}
    run_directory = directory / str(len(list(directory.iterdir())))
    run_directory.mkdir()
    (run_directory / "result.json").write_text(
        json.dumps(outcome | ({} if status == "ok" else {"error": "=1+1 <script>"}))
    )
    return run_directory


def store_noise_sweep(directory, min_effective_sigma):
    for attack, sigma, seed in product("ab", (None, 0.1, 1, 10), range(2)):
        is_effective = sigma is not None and sigma >= min_effective_sigma[attack]
        decibels, accuracy = 0.1 if is_effective else 5 + (attack == "b"), 0.9 - 0.02 * (sigma or 0)
        metrics = {
            "psnr": build_metric(10 + decibels, 10),
            "psnr_advantage": build_metric(decibels),
            "accuracy": build_metric(accuracy),
        }
        verdict = "no_leak_found" if is_effective else "leaks"
        store_result(directory, attack, sigma, seed, verdict, **metrics, accuracy_drop=build_metric(0.9 - accuracy))
    return summarize_defenses(build_cells(read_runs(directory)))


def test_the_recommendation_uses_the_worst_attack(tmp_path):
    summaries = store_noise_sweep(tmp_path, {"a": 1, "b": 0.1})
    assert [(summary.defense, summary.worst.attack, summary.verdict) for summary in summaries[:2]] == [
        ("none", "b", "leaks"),
        ("noise sigma=0.1", "a", "leaks"),
    ]
    use, weakest = recommend_defense(summaries)
    assert use.startswith("Use noise sigma=1:")
    assert weakest.endswith("is noise sigma=1. Accuracy is 0.880, at a cost of 0.020.")
    assert [summary.defense for summary in find_pareto_front(summaries)] == [
        "none",
        "noise sigma=0.1",
        "noise sigma=1",
    ]


@pytest.mark.parametrize("outcome", [{"status": "failed", "verdict": None}, {"verdict": "inconclusive"}, {}])
def test_one_failed_or_leaking_seed_prevents_a_recommendation(outcome, tmp_path):
    store_noise_sweep(tmp_path, {"a": 10, "b": 10})
    store_result(tmp_path, "a", 10, seed=7, **outcome)
    assert get_recommendation(tmp_path)[0].startswith("No defense in this sweep was shown to stop")


def get_recommendation(directory):
    return recommend_defense(summarize_defenses(build_cells(read_runs(directory))))


def test_a_recommended_defense_has_run_against_every_applicable_attack(tmp_path):
    store_noise_sweep(tmp_path, {"a": 10, "b": 10})
    store_result(tmp_path, "strong", accuracy=build_metric(0.95))
    assert "noise sigma=10 (strong: not run)" in get_recommendation(tmp_path)[0]
    store_result(tmp_path, "strong", 10, status="skipped", verdict=None)
    assert get_recommendation(tmp_path)[0].startswith("Use noise sigma=10:")


def test_no_weakest_setting_is_named_without_a_leaking_one(tmp_path):
    store_noise_sweep(tmp_path, {"a": 0.1, "b": 0.1})
    store_result(tmp_path, "a", 10, seed=7, verdict="inconclusive")
    assert len(get_recommendation(tmp_path)) == 1


def test_models_at_chance_are_not_ranked(tmp_path):
    for sigma, verdict in ((None, "leaks"), (1, "no_leak_found")):
        store_result(tmp_path, sigma=sigma, verdict=verdict, accuracy=build_metric(0.12, 0.1))
    assert "learn too little" in get_recommendation(tmp_path)[0]


def test_three_seeds_can_exclude_a_leak_if_the_attack_works_undefended(tmp_path):
    def add_run_and_get_verdict(seed, sigma, verdict):
        rates = {"victim_rate": build_metric(0.1 + seed / 100, 0.1), "exposed": build_metric(0, 0)}
        store_result(tmp_path, sigma=sigma, seed=seed, verdict=verdict, **rates)
        return build_cells(read_runs(tmp_path))[-1].verdict

    add_run_and_get_verdict(0, None, "leaks")
    assert [add_run_and_get_verdict(seed, 1, "inconclusive") for seed in range(3)] == ["inconclusive"] * 2 + [
        "no_leak_found"
    ]


def test_intervals_are_over_distinct_seeds_of_one_config(tmp_path):
    values = [0.5, 0.6, 0.9]
    for seed, value in [*enumerate(values), (2, 0.9)]:
        store_result(tmp_path, seed=seed, extra_config={"hardware": {"threads": value}}, auc=build_metric(value, 0.5))
    store_result(tmp_path, seed=3, extra_config={"fl": {"lr": 1}}, auc=build_metric(0.1, 0.5))
    runs = read_runs(tmp_path)
    assert len({run.get_scenario_label() for run in runs}) == 1
    cell, _ = sorted(build_cells(runs), key=lambda cell: -len(cell.runs))
    auc = cell.get_metric("auc")
    assert (auc.low, auc.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert (auc.n, auc.control) == (3, 0.5)


def get_leakage(metrics):
    return compute_leakage({"metrics": metrics})


def test_leakage_is_scaled_from_the_control_to_the_perfect_value():
    assert get_leakage({"auc": build_metric(0.75, 0.5)}) == 0.5
    assert get_leakage({"psnr_advantage": build_metric(10)}) == pytest.approx(0.9)
    assert get_leakage({"victim_rate": build_metric(0.1, 0.1), "exposed": build_metric(0.6, 0)}) == 0.6
    assert get_leakage({"accuracy": build_metric(0.9, 0.1)}) is None


def test_report_covers_invalid_and_failed_runs_and_escapes_their_text(tmp_path):
    store_noise_sweep(tmp_path, {"a": 1, "b": 1})
    images = np.zeros((3, 1, 8, 8), "float32")
    np.savez(tmp_path / "0/images.npz", samples=images, control=images, private=images, is_victim=[True] * 3)
    store_result(tmp_path, "<script>", status="failed", verdict=None)
    store_result(tmp_path, "c", status="skipped", verdict=None)
    (store_result(tmp_path) / "result.json").write_text("[1")
    (store_result(tmp_path) / "result.json").write_text('{"format": 99}')
    write_sweep_report(tmp_path)
    rows, page = read_summary(tmp_path), (tmp_path / "report.html").read_text()
    assert sorted(row["status"] for row in rows) == ["failed"] * 3 + ["ok"] * 16 + ["skipped"]
    assert "'=1+1 <script>" in [row["error"] for row in rows]
    assert "<script>" not in page
    assert page.count('class="strip"') == 3
    assert "Leakage against accuracy" in page
    assert "psnr by defense.noise.sigma" in page
    assert (tmp_path / "tables/1-defences.csv").read_text().startswith("defense,verdict,worst attack,leakage,")
    assert {path.suffix for path in (tmp_path / "tables").glob("1-attacks.*")} == {".csv", ".md", ".tex"}


def test_an_empty_directory_or_a_single_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="no result"):
        write_sweep_report(tmp_path)
    with pytest.raises(UserError, match="is one run"):
        write_sweep_report(store_result(tmp_path))


def test_exports_escape_markup():
    table = Table("t", "", ["a_b"], [["\\input{x} 5% | <b>\n_x_"]])
    assert r"\textbackslash{}input\{x\} 5\% \textbar{} \textless{}b\textgreater{} \_x\_ \\" in render_latex(table)
    assert render_markdown(table) == "| a_b |\n| --- |\n| \\\\input{x} 5% \\| \\<b\\> \\_x\\_ |\n"


def test_a_victim_rate_at_chance_does_not_pool_to_a_leak(tmp_path):
    for seed in range(3):
        rates = {"victim_rate": build_metric(0.1 + seed / 1000, 0), "exposed": build_metric(0, 0)}
        store_result(tmp_path, seed=seed, verdict="inconclusive", extra_config={"fl": {"clients": 10}}, **rates)
    assert [cell.verdict for cell in build_cells(read_runs(tmp_path))] == ["inconclusive"]
