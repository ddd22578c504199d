"""A plug-in's findings, evaluator and metrics, from a run to the report of a sweep."""

import json
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedbench import Attack, Evaluator, Findings, GroundTruth, Metric, MetricSpec, Scorecard, Streams, UserError, run
from fedbench.attacks.findings import Failure, Reconstruction
from fedbench.attacks.membership.findings import Membership, MembershipScores
from fedbench.evaluation.evaluator import get_evaluator
from fedbench.evaluation.metric_specs import BUILTIN_SPECS
from fedbench.evaluation.pipeline import evaluate_attack
from fedbench.evaluation.quality import QualityEvaluator
from fedbench.experiment import run_experiment
from fedbench.sweeps.leakage import compute_leakage, get_headline
from fedbench.sweeps.report import write_sweep_report
from fedbench.tasks.classification import Classification
from tests.helpers import TINY, build_test_experiment, read_summary

PLUGIN = """
from dataclasses import dataclass

from fedbench import Attack, Evaluator, Findings, Metric, MetricSpec, Scope, Scorecard, Settings


@dataclass(frozen=True)
class AgeEstimate(Findings):
    error: float


class AgeEvaluator(Evaluator):
    findings_type = AgeEstimate
    metrics = (MetricSpec("age_error", "Error of the inferred <age>.", "lower", 0, ["headline", "leakage"]),)

    def evaluate_findings(self, findings, ground_truth):
        error = 9.5 if ground_truth.undefended else findings.error
        verdict = "leaks" if error < 5 else "no_leak_found"
        return Scorecard(verdict, "The age was estimated.", {"age_error": Metric(error, control=10.0)})


class AgeAttack(Attack):
    def declare_scope(self, defenses):
        return Scope("the inference of age")

    def conclude(self, model):
        return AgeEstimate(2.0)


class AgeInference(Settings):
    def __call__(self, knowledge):
        return AgeAttack(knowledge)
"""


def run_with_findings(findings):
    class FixedAttack(Attack):
        def conclude(self, model):
            return findings

    return run_experiment(replace(build_test_experiment(TINY, "attack=none model=mlp"), attack=FixedAttack)).card


def test_plugin_metrics_reach_the_reports_without_importing_the_plugin(tmp_path, monkeypatch, capsys):
    (tmp_path / "age_plugin.py").write_text(PLUGIN)
    sweep = tmp_path / "sweep"
    overrides = "attack=none attack._target_=age_plugin.AgeInference model=mlp dataset=mnist_5k logger=none"
    training = "hardware=cpu fl.clients=2 fl.rounds=10 fl.lr=0.02 dataset.partition=iid"
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        for defense in ("none", "quantize"):
            run(f"{overrides} {training} defense={defense}".split(), sweep / defense)
    del sys.modules["age_plugin"]
    outcome = json.loads((sweep / "none/result.json").read_text())
    assert (outcome["format"], [spec["name"] for spec in outcome["metric_specs"]]) == (1, ["age_error"])
    assert "↓ Error of the inferred &lt;age&gt;." in (sweep / "none/report.html").read_text("utf-8")

    write_sweep_report(sweep)
    assert "age_plugin" not in sys.modules
    rows = [(row["verdict"], float(row["age_error"]), float(row["leakage"])) for row in read_summary(sweep)]
    assert rows == [("leaks", 2, 0.8), ("no_leak_found", 9.5, 0.05)]
    output = capsys.readouterr().out
    assert "Use quantize:" in output and "This excludes only the inference of age." in output
    assert "age_error 2.000 (10); leaks in 1 of 1" in (sweep / "tables/1-attacks.csv").read_text()
    assert "Error of the inferred" in (sweep / "tables/1-metrics.md").read_text()


class UnregisteredFindings(Findings):
    pass


@pytest.mark.parametrize(
    ("findings", "message"),
    [(UnregisteredFindings(), "findings_type = UnregisteredFindings"), (None, "it returned NoneType")],
)
def test_findings_without_an_evaluator_are_a_user_error(findings, message):
    with pytest.raises(UserError, match=message):
        run_with_findings(findings)


def test_a_subclass_of_findings_inherits_the_evaluator():
    class Timeout(Failure):
        pass

    assert type(get_evaluator(Timeout("it timed out"))) is type(get_evaluator(Failure("")))


def test_a_plugin_cannot_replace_a_builtin_evaluator():
    with pytest.raises(UserError, match="Define a subclass of Reconstruction"):

        class Replacement(Evaluator):
            findings_type = Reconstruction


def test_a_plugin_evaluator_cannot_exclude_a_leak_for_an_undeclared_attack():
    class EmptyFindings(Findings):
        pass

    class LenientEvaluator(Evaluator):
        findings_type = EmptyFindings

        def evaluate_findings(self, findings, ground_truth):
            return Scorecard("no_leak_found", "Nothing was recovered.")

    card = run_with_findings(EmptyFindings())
    assert card.verdict == "inconclusive"
    assert "does not declare itself" in card.sentence


def test_a_plugin_task_uses_its_own_quality_evaluator():
    class Ranking(Classification):
        pass

    class RankingEvaluator(QualityEvaluator):
        task_type = Ranking
        metrics = (MetricSpec("ndcg", "Normalized discounted cumulative gain.", "higher", 1, ["quality"]),)

        def evaluate_model(self, model, baseline, population):
            return {"ndcg": Metric(0.75)}

    built = build_test_experiment(TINY, "attack=none model=mlp")
    card = run_experiment(replace(built, dataset=lambda *args: replace(built.dataset(*args), task=Ranking()))).card
    assert card.metrics["ndcg"].value == 0.75 and "accuracy" not in card.metrics
    assert RankingEvaluator.metrics[0] in card.specs


def test_membership_of_any_task_is_evaluated_from_the_member_ids(tmp_path):
    candidates = [f"row{index}" for index in range(40)]
    findings = Membership(
        candidate_ids=candidates, attack=MembershipScores(np.arange(40) - 19.5), control=MembershipScores(np.zeros(40))
    )
    population = SimpleNamespace(member_ids=frozenset(candidates[20:]))
    card = evaluate_attack(findings, GroundTruth(population, {}, Streams(0), tmp_path))
    assert (card.verdict, card.metrics["auc"].value, card.metrics["auc"].control) == ("leaks", 1, 0.5)
    assert (card.tables[0].name, card.tables[0].rows[0]) == ("candidates", ("row39", "yes", 19.5, None))
    assert card.metrics.keys() <= BUILTIN_SPECS.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"direction": "up"}, "direction"),
        ({"roles": "leakage"}, "roles"),
        ({"direction": "higher", "roles": ["leakage"]}, "perfect_value"),
    ],
)
def test_an_invalid_spec_is_refused_and_an_invalid_stored_spec_is_ignored(arguments, message):
    with pytest.raises(ValueError, match=message):
        MetricSpec("score", "", **arguments)
    stored_specs = [{"name": "score", "description": ""} | arguments, 7]
    assert compute_leakage({"metrics": {"score": {"value": 1, "control": 0}}, "metric_specs": stored_specs}) is None


def test_a_stored_headline_takes_precedence_over_a_builtin_one():
    stored = asdict(MetricSpec("score", "", roles=["headline"])) | {"field_of_a_later_version": 1}
    assert get_headline({"metrics": {"psnr": {}, "auc": {}, "score": {}}}) == "auc"
    assert get_headline({"metrics": {"psnr": {}, "auc": {}, "score": {}}, "metric_specs": [stored]}) == "score"
