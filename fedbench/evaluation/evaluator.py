"""The interface that turns an attack's findings into metrics and a verdict."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from fedbench.attacks.findings import Failure, Findings
from fedbench.errors import UserError
from fedbench.evaluation.metric_specs import MetricSpec
from fedbench.evaluation.scorecard import GroundTruth, OutputSaver, Scorecard
from fedbench.evaluation.verdict import describe_failure

_evaluator_types: dict[type, type[Evaluator]] = {}


class Evaluator[F: Findings](ABC):
    """Evaluates one type of findings. A subclass that sets `findings_type` is registered when it is defined.

    Attributes:
        findings_type: The `Findings` subclass that it evaluates. That includes subclasses without their own evaluator.
        metrics: The declarations of the metrics that it reports.
    """

    findings_type: ClassVar[type[Findings]]
    metrics: ClassVar[Sequence[MetricSpec]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "findings_type" in vars(cls):
            check_registration(cls, cls.findings_type)
            _evaluator_types[cls.findings_type] = cls

    @abstractmethod
    def evaluate_findings(self, findings: F, ground_truth: GroundTruth) -> Scorecard:
        """Return the metrics and the verdict of `findings`, by comparison with `ground_truth`."""

    def save_unscored(self, findings: F, save_output: OutputSaver) -> F:
        """Pass any part of `findings` that should survive a failed evaluation to `save_output`.

        Returns:
            The findings to evaluate.
        """
        return findings


def check_registration(evaluator_type: type, evaluated_type: type) -> None:
    """Refuse a plug-in's `evaluator_type` for a built-in `evaluated_type`, as it would affect later jobs."""
    if evaluated_type.__module__.startswith("fedbench.") and not evaluator_type.__module__.startswith("fedbench."):
        name = evaluated_type.__name__
        raise UserError(
            f"{evaluator_type.__name__} cannot replace the evaluator of {name}. Define a subclass of {name}."
        )


def get_evaluator(findings: Findings) -> Evaluator:
    """Return the evaluator of the class of `findings`, or of its nearest base class other than `Findings`."""
    for findings_type in type(findings).__mro__:
        if findings_type in _evaluator_types and (findings_type is not Findings or type(findings) is Findings):
            return _evaluator_types[findings_type]()
    name = type(findings).__name__
    if not isinstance(findings, Findings):
        raise UserError(f"The attack's conclude() must return a fedbench.Findings, but it returned {name}.")
    raise UserError(
        f"The attack returned {name}, which has no evaluator. In the module that defines {name}, "
        f"add a subclass of fedbench.Evaluator with findings_type = {name}."
    )


def run_evaluator(findings: Findings, ground_truth: GroundTruth) -> Scorecard:
    """Return what the evaluator of `findings` makes of them and `ground_truth`, with the specs of its metrics."""
    evaluator = get_evaluator(findings)
    return evaluator.evaluate_findings(findings, ground_truth).add_metrics({}, evaluator.metrics)


class NoAttackEvaluator(Evaluator[Findings]):
    """Reports a run without an attack."""

    findings_type = Findings

    def evaluate_findings(self, findings: Findings, ground_truth: GroundTruth) -> Scorecard:
        return Scorecard(None, "No attack was run, so this result says nothing about privacy.")


class FailureEvaluator(Evaluator[Failure]):
    """Reports an attack that produced nothing."""

    findings_type = Failure

    def evaluate_findings(self, findings: Failure, ground_truth: GroundTruth) -> Scorecard:
        return Scorecard("inconclusive", describe_failure(findings.reason))
