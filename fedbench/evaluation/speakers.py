"""The evaluation of speaker audits, of a simulated recognizer or a deployed one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from fedbench.attacks.speaker.findings import DeployedMembership, SpeakerMembership, SpeakerResult, StudyResults
from fedbench.evaluation.evaluator import Evaluator
from fedbench.evaluation.figures import Plot, Series, Table
from fedbench.evaluation.membership import MembershipEvaluator
from fedbench.evaluation.membership_metrics import estimate_auc, estimate_decision_metrics
from fedbench.evaluation.metric import Metric
from fedbench.evaluation.metric_specs import DEPLOYED_AUDIT_METRICS
from fedbench.evaluation.scorecard import GroundTruth, Scorecard

MEMORIZATION_RATIO = 0.5  # of the error rates of members and non-members, below which a model has memorized
STUDY_METRICS = ("balanced_accuracy", "auc", "audit_accuracy", "precision", "recall", "f1")


class SpeakerMembershipEvaluator(MembershipEvaluator[SpeakerMembership]):
    """Adds the query counts, the error rates and any study to the evaluation of membership."""

    findings_type = SpeakerMembership
    candidate_name = "speaker"
    history_titles: ClassVar = MembershipEvaluator.history_titles | {"cer": "Character error rate, held-out speakers"}

    def build_card(self, findings: SpeakerMembership, is_member: np.ndarray, ground_truth: GroundTruth) -> Scorecard:
        card = super().build_card(findings, is_member, ground_truth)
        sentence, error_rates = card.sentence, np.array(findings.error_rates)
        member_error, other_error = error_rates[is_member].mean(), error_rates[~is_member].mean()
        if findings.recordings == "trained" and member_error < MEMORIZATION_RATIO * other_error:
            sentence += (
                f" The recognizer has memorized the queried recordings (character error rate {member_error:.2f}; "
                f"non-members: {other_error:.2f}), so this says little about other recordings of the same speakers, "
                "or about a model that generalizes."
            )
        if study := findings.study:
            plots, table = _summarize_study(study, is_member)
            sentence = f"{sentence} {study.note}".strip()
            card = replace(card, plots=plots + card.plots, tables=[table, *card.tables])
        queries = Metric(fmean(findings.query_counts), n=len(is_member))
        return replace(card, sentence=sentence, metrics=card.metrics | {"queries": queries})

    def describe_queries(self, findings: SpeakerMembership) -> str:
        count = max(findings.query_counts)
        bound = "up to " if min(findings.query_counts) < count else ""
        return f"from {bound}{count} {findings.recordings} recording{'s' if count > 1 else ''} per speaker"

    def get_extra_columns(self, findings: SpeakerMembership) -> dict[str, Sequence[Any]]:
        return {"queries": findings.query_counts, "cer": findings.error_rates}


class DeployedAuditEvaluator(Evaluator[DeployedMembership]):
    """Reports the decisions on a deployed recognizer, whose true members are unknown."""

    findings_type = DeployedMembership
    metrics = DEPLOYED_AUDIT_METRICS

    def evaluate_findings(self, findings: DeployedMembership, ground_truth: GroundTruth) -> Scorecard:
        speakers, counts = findings.speakers, Counter(speaker.verdict for speaker in findings.speakers)
        metrics = {
            "speakers_named": Metric(counts["member"], n=len(speakers)),
            "speakers_inconclusive": Metric(counts["inconclusive"], n=len(speakers)),
        }
        sentence = (
            f"The recognizer transcribes {counts['member']} of {len(speakers)} speakers more accurately than their "
            "recordings explain, as it would if it had been trained on them."
            if counts["member"]
            else f"None of {len(speakers)} speakers is shown to be a member. This does not show that none was used."
        )
        if counts["inconclusive"]:
            sentence += f" The test is inconclusive for {counts['inconclusive']}; speakers.csv gives the reasons."
        groups = {verdict: [speaker for speaker in speakers if speaker.verdict == verdict] for verdict in counts}
        series = [
            Series(verdict, [speaker.reference_cer or 0 for speaker in group], [speaker.cer for speaker in group])
            for verdict, group in groups.items()
        ]
        plot = Plot("Character error rate by speaker", "reference recognizers", "audited recognizer", series, "points")
        caption = "p_corrected is corrected for multiple tests. no_evidence does not show that a voice was not used."
        table = Table(
            "speakers", caption, [field.name for field in fields(SpeakerResult)], list(map(astuple, speakers))
        )
        plots = [] if speakers[0].reference_cer is None else [plot]
        return Scorecard(
            "leaks" if counts["member"] else "inconclusive", sentence, metrics, plots=plots, tables=[table]
        )


def _summarize_study(study: StudyResults, is_member: np.ndarray) -> tuple[list[Plot], Table]:
    def evaluate_scores(scores: np.ndarray) -> list[float]:
        metrics = estimate_decision_metrics(scores > 0, is_member) | {"auc": estimate_auc(scores, is_member)}
        return [metrics[name].value or 0 for name in STUDY_METRICS]  # an undefined precision counts as 0

    rows, curves = [], defaultdict(list)
    for auditor, by_value in study.scores.items():
        # values x repeats x metrics
        results = np.array([[evaluate_scores(repeat.scores) for repeat in repeats] for repeats in by_value.values()])
        means, deviations = results.mean(1), results[:, :, 0].std(1)
        for value, mean, deviation in zip(by_value, means.tolist(), deviations.tolist(), strict=True):
            rows.append((auditor, value, results.shape[1], mean[0], deviation, *mean[1:]))
        for name, column in zip(STUDY_METRICS, means.T.tolist(), strict=True):
            curves[name].append(Series(auditor, list(by_value), column))
    caption = (
        "Means over repeats. its_spread is the standard deviation of balanced_accuracy. The repeats share their "
        "recognizers and speakers, so it gives no confidence interval."
    )
    headings = ("auditor", study.variable, "repeats", STUDY_METRICS[0], "its_spread", *STUDY_METRICS[1:])
    plots = [Plot(name, study.variable, "", series) for name, series in curves.items()]
    return plots, Table("study", caption, headings, rows)
