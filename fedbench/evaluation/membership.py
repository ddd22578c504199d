"""The evaluation of membership inference, for any task, against the true member IDs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fedbench.attacks.membership.findings import Membership
from fedbench.attacks.scope import Scope
from fedbench.evaluation.evaluator import Evaluator
from fedbench.evaluation.figures import Plot, Series, Table
from fedbench.evaluation.membership_metrics import (
    compute_roc,
    estimate_auc,
    estimate_decision_metrics,
    estimate_shuffled_auc,
    estimate_tpr,
)
from fedbench.evaluation.metric import Metric, estimate_rate
from fedbench.evaluation.metric_specs import MEMBERSHIP_METRICS
from fedbench.evaluation.scorecard import GroundTruth, OutputSaver, Scorecard
from fedbench.evaluation.verdict import (
    FAILS_UNDEFENDED,
    MARGIN,
    SIGNIFICANCE,
    Verdict,
    decide_negative_verdict,
    describe_failure,
)

FPR_PERCENTS = (1, 10)


class MembershipEvaluator[F: Membership](Evaluator[F]):
    """Measures how well the scores separate `Population.member_ids` from the other candidates.

    Attributes:
        candidate_name: What a candidate is. Its plural names the table of candidates.
        history_titles: The plot title of each key of the training history to show.
    """

    findings_type: ClassVar[type[Membership]] = Membership
    metrics = MEMBERSHIP_METRICS
    candidate_name: ClassVar[str] = "candidate"
    history_titles: ClassVar[dict[str, str]] = {"train_loss": "Training loss"}

    def evaluate_findings(self, findings: F, ground_truth: GroundTruth) -> Scorecard:
        is_member = np.array([candidate in ground_truth.population.member_ids for candidate in findings.candidate_ids])
        if is_member.all() or not is_member.any():
            return Scorecard("inconclusive", f"The {self.candidate_name}s must include both members and non-members.")
        if not all(np.isfinite(method.scores).all() for method in (findings.attack, findings.control)):
            return Scorecard("inconclusive", describe_failure("its scores are not finite"))
        return self.build_card(findings, is_member, ground_truth)

    def save_unscored(self, findings: F, save_output: OutputSaver) -> F:
        rows = list(zip(findings.candidate_ids, findings.attack.scores.tolist(), strict=True))
        save_output(
            Scorecard(None, "", tables=[Table(f"{self.candidate_name}s", "", (self.candidate_name, "score"), rows)])
        )
        return findings

    def build_card(self, findings: F, is_member: np.ndarray, ground_truth: GroundTruth) -> Scorecard:
        """Return the evaluation of valid `findings`, given the mask `is_member` and the rest of `ground_truth`."""
        metrics = _compute_metrics(findings, is_member, ground_truth.streams.numpy("membership"))
        verdict, sentence = self._decide_verdict(findings, metrics["auc"], ground_truth.scope)
        if rates := [f"{percent}%" for percent in FPR_PERCENTS if metrics[f"tpr_at_{percent}_fpr"].value is None]:
            sentence += (
                f" A false-positive rate of {' or '.join(rates)} is unresolvable with {(~is_member).sum()} non-members."
            )
        plots = self._plot_scores(findings, is_member) + self._plot_training(findings, ground_truth)
        tables = [self._build_table(findings, is_member)]
        return Scorecard(verdict, sentence, metrics, curves=findings.curves, plots=plots, tables=tables)

    def describe_queries(self, findings: F) -> str:
        """Return the phrase that follows "the AUC" in the summary of `findings`."""
        return f"over {len(findings.candidate_ids)} {self.candidate_name}s"

    def get_extra_columns(self, findings: F) -> dict[str, Sequence[Any]]:
        """Return further columns of `findings` for the table of candidates, by heading."""
        return {}

    def _decide_verdict(self, findings: F, auc: Metric, scope: Scope | None) -> tuple[Verdict, str]:
        assert auc.low is not None and auc.high is not None and auc.control is not None
        queries, upper_bound = self.describe_queries(findings), auc.high
        result = f"the AUC {queries} is {auc.value:.2f} (without the model's outputs: {auc.control:.2f})"
        if auc.low > max(auc.control, 0.5):
            return "leaks", f"The model reveals which {self.candidate_name}s it was trained on: {result}."

        def find_limitation() -> str | None:
            if upper_bound >= 0.5 + MARGIN:
                return f"there are too few {self.candidate_name}s to bound the AUC below {0.5 + MARGIN:g}"
            if upper_bound < 0.5:
                return "members score lower than non-members, so the reversed scores would separate them"
            if findings.run_on_surrogate is None:
                return FAILS_UNDEFENDED
            surrogate, is_member = findings.run_on_surrogate()
            return None if (estimate_auc(surrogate.scores, is_member).low or 0) > 0.5 else FAILS_UNDEFENDED

        finding = f"The attack did not significantly outperform its control: {result}."
        return decide_negative_verdict(finding, scope, f"an AUC of {0.5 + MARGIN:g}", find_limitation)

    def _plot_scores(self, findings: F, is_member: np.ndarray) -> list[Plot]:
        scores = findings.attack.scores
        attack, control = compute_roc(scores, is_member), compute_roc(findings.control.scores, is_member)
        curves = [Series("attack", *attack), Series("control", *control), Series("chance", attack[0], attack[0])]
        groups = [Series("members", scores[is_member].tolist()), Series("non-members", scores[~is_member].tolist())]
        return [
            Plot("ROC", "false-positive rate", "true-positive rate", curves, log_x=True),
            Plot("Scores", "score (above 0: predicted member)", f"{self.candidate_name}s", groups, "histogram"),
        ]

    def _plot_training(self, findings: F, ground_truth: GroundTruth) -> list[Plot]:
        shadows = {f"shadow {number}": history for number, history in enumerate(findings.shadow_histories, 1)}
        plots = []
        for key, title in self.history_titles.items():
            curves = []
            for name, history in ({"target": ground_truth.history} | shadows).items():
                points = [point for point in history if key in point]
                curves.append(Series(name, [point["round"] for point in points], [point[key] for point in points]))
            plots.append(Plot(title, "round", "", curves))
        return plots

    def _build_table(self, findings: F, is_member: np.ndarray) -> Table:
        scores, p_values = findings.attack.scores, findings.attack.p_values
        columns = {
            self.candidate_name: findings.candidate_ids,
            "member": np.where(is_member, "yes", "no").tolist(),
            **self.get_extra_columns(findings),
            "score": scores.tolist(),
            "p_value": [None] * len(scores) if p_values is None else p_values.tolist(),
        }
        caption = "Highest score first. p_value is the probability of such a score for a non-member, uncorrected."
        rows = sorted(zip(*columns.values(), strict=True), key=lambda row: -row[-2])
        return Table(f"{self.candidate_name}s", caption, list(columns), rows)


def _compute_metrics(findings: Membership, is_member: np.ndarray, rng: np.random.Generator) -> dict[str, Metric]:
    def evaluate_scores(scores: np.ndarray) -> dict[str, Metric]:
        rates = {f"tpr_at_{percent}_fpr": estimate_tpr(percent, scores, is_member, rng) for percent in FPR_PERCENTS}
        return {"auc": estimate_auc(scores, is_member)} | estimate_decision_metrics(scores > 0, is_member) | rates

    attack, control = evaluate_scores(findings.attack.scores), evaluate_scores(findings.control.scores)
    metrics = {name: replace(metric, control=control[name].value) for name, metric in attack.items()}
    metrics["auc_shuffled"] = estimate_shuffled_auc(findings.attack.scores, is_member, rng)
    if findings.attack.p_values is not None:
        for name, mask in (("members_flagged", is_member), ("non_members_flagged", ~is_member)):
            is_flagged = findings.attack.p_values[mask] < SIGNIFICANCE
            metrics[name] = estimate_rate(float(is_flagged.mean()), len(is_flagged), SIGNIFICANCE)
    return metrics
