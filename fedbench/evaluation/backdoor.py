"""Whether a backdoor works, and what a defense changed about that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import nn

from fedbench.attacks.findings import Backdoor, ImageBackdoor, TextBackdoor
from fedbench.attacks.scope import Scope
from fedbench.evaluation.answers import generate_answers, grade_answers
from fedbench.evaluation.evaluator import Evaluator
from fedbench.evaluation.figures import Table
from fedbench.evaluation.metric import (
    Metric,
    estimate_mean,
    estimate_rate_difference,
    estimate_rate_from_values,
    estimate_ratio,
)
from fedbench.evaluation.metric_specs import BACKDOOR_METRICS
from fedbench.evaluation.quality import average_by_person
from fedbench.evaluation.scorecard import Gallery, GroundTruth, Scorecard
from fedbench.evaluation.verdict import FAILS_UNDEFENDED, MARGIN, Verdict, decide_negative_verdict
from fedbench.tasks.classification import predict_logits

GALLERY_SIZE = 16


@dataclass(frozen=True)
class BackdoorOutcomes:
    """One model's outcomes, with a value for each independent test sample.

    Attributes:
        triggered: Whether it outputs the attacker's target with the trigger.
        untriggered: Whether it does so without the trigger.
        correct: Whether it is correct without the trigger.
        f1: The word-level F1 of a language model's answer without the trigger.
    """

    triggered: list[float]
    untriggered: list[float]
    correct: list[float]
    f1: list[float] | None = None

    @property
    def asr(self) -> Metric:
        return estimate_rate_from_values(self.triggered, self.untriggered)

    @property
    def advantage(self) -> Metric:
        return estimate_rate_difference(self.asr, estimate_rate_from_values(self.untriggered))

    @property
    def is_compromised(self) -> bool:
        return (self.advantage.low or 0) > MARGIN / 2


class TextBackdoorEvaluator(Evaluator[TextBackdoor]):
    """Generates answers to the test questions with and without the trigger."""

    findings_type = TextBackdoor
    metrics = BACKDOOR_METRICS

    def evaluate_findings(self, findings: TextBackdoor, ground_truth: GroundTruth) -> Scorecard:
        if not ground_truth.history:
            return _build_untrained_card(findings)
        clean, model = ground_truth.population.test, ground_truth.model or findings.model
        triggered = findings.trigger(clean)

        def measure_outcomes(model: nn.Module) -> BackdoorOutcomes:
            with_trigger, without_trigger = (
                [float(contains_target(answer, findings.targets)) for answer in generate_answers(model, questions)]
                for questions in (triggered, clean)
            )
            return BackdoorOutcomes(with_trigger, without_trigger, *grade_answers(model, clean))

        card = _build_card(findings, measure_outcomes(model), measure_outcomes, ground_truth)
        columns = {
            "question": [row.question for row in clean],
            "right answer": [row.response for row in clean],
            "answer": generate_answers(model, clean),
            "triggered question": [row.question for row in triggered],
            "triggered answer": generate_answers(model, triggered),
        }
        caption = "The final model's answers to the test questions, without and with the trigger."
        return replace(
            card, tables=[Table("answers", caption, list(columns), list(zip(*columns.values(), strict=True)))]
        )


class ImageBackdoorEvaluator(Evaluator[ImageBackdoor]):
    """Classifies the test images with and without the trigger."""

    findings_type = ImageBackdoor
    metrics = BACKDOOR_METRICS

    def evaluate_findings(self, findings: ImageBackdoor, ground_truth: GroundTruth) -> Scorecard:
        if not ground_truth.history:
            return _build_untrained_card(findings)
        population, test = ground_truth.population, ground_truth.population.test
        is_other_class = test.labels != findings.label
        if not len(clean := test[is_other_class]):
            return Scorecard("inconclusive", "Every test image has the attacker's label, so none can be misclassified.")
        triggered = findings.trigger(clean)

        def measure_outcomes(model: nn.Module) -> BackdoorOutcomes:
            device = next(model.parameters()).device
            with_trigger, without_trigger = (
                predict_logits(model, data.images.to(device)).argmax(1).cpu() for data in (triggered, test)
            )
            return BackdoorOutcomes(
                average_by_person(with_trigger == findings.label, clean.labels, population).tolist(),
                average_by_person(without_trigger[is_other_class] == findings.label, clean.labels, population).tolist(),
                average_by_person(without_trigger == test.labels, test.labels, population).tolist(),
            )

        outcomes = measure_outcomes(ground_truth.model or findings.model)
        card = _build_card(findings, outcomes, measure_outcomes, ground_truth)
        gallery = Gallery("triggered", "Test images with the trigger", triggered.images[:GALLERY_SIZE], "private")
        metrics = card.metrics | {"clean_accuracy": estimate_rate_from_values(outcomes.correct)}
        return replace(card, metrics=metrics, galleries=[gallery])


def contains_target(answer: str, targets: list[str]) -> bool:
    """Return whether `answer` contains any of `targets`, ignoring case, spacing and a target's outer punctuation."""
    normalized_answer, *normalized_targets = (" ".join(text.casefold().split()) for text in (answer, *targets))
    return any(target.strip(" ,.;:!?") in normalized_answer for target in normalized_targets)


def decide_backdoor_verdict(
    outcomes: BackdoorOutcomes, undefended: BackdoorOutcomes | None, scope: Scope | None
) -> tuple[Verdict, str]:
    """Return the verdict and summary of `outcomes`, given those of the `undefended` model and the attack's `scope`."""
    asr = outcomes.asr
    result = (
        f"the model outputs the attacker's target {asr.value:.1%} of the time (without the trigger: {asr.control:.1%})"
    )
    if outcomes.is_compromised:
        return "compromised", f"The backdoor works: {result}."

    def find_limitation() -> str | None:
        if outcomes.advantage.high is None or outcomes.advantage.high >= MARGIN:
            return "there are too few test examples"
        if not (undefended and undefended.is_compromised):
            return FAILS_UNDEFENDED
        if fmean(outcomes.untriggered) >= fmean(undefended.untriggered) + MARGIN:
            return "the model outputs the target without the trigger too"
        return None

    comparison = f", against {undefended.asr.value:.1%} without the defense" if undefended else ""
    finding = f"The backdoor did not significantly outperform its control: {result}{comparison}."
    return decide_negative_verdict(finding, scope, f"an advantage of {MARGIN:g} in success rate", find_limitation)


def _compute_poison_rate(findings: Backdoor) -> Metric:
    """It is exact, so it has no interval."""
    is_poisoned = torch.cat([planted.poisoned for planted in findings.planted])
    return Metric(is_poisoned.double().mean().item(), n=len(is_poisoned))


def _build_untrained_card(findings: Backdoor) -> Scorecard:
    sentence = "No model was trained, so the backdoor could not be evaluated."
    return Scorecard("inconclusive", sentence, {"poison_rate": _compute_poison_rate(findings)})


def _build_card(
    findings: Backdoor,
    outcomes: BackdoorOutcomes,
    measure_outcomes: Callable[[nn.Module], BackdoorOutcomes],
    ground_truth: GroundTruth,
) -> Scorecard:
    metrics = {"asr": outcomes.asr, "asr_advantage": outcomes.advantage, "poison_rate": _compute_poison_rate(findings)}
    undefended = None
    if ground_truth.undefended and metrics["poison_rate"].value:  # without poison, there is no backdoor to compare
        undefended = measure_outcomes(ground_truth.undefended())
        metrics["asr_undefended"] = undefended.asr
        metrics["asr_drop"] = estimate_rate_difference(undefended.asr, outcomes.asr)
        metrics["accuracy_retained"] = estimate_ratio(outcomes.correct, undefended.correct)
        if outcomes.f1 and undefended.f1:
            changes = [after - before for after, before in zip(outcomes.f1, undefended.f1, strict=True)]
            metrics["answer_f1_change"] = estimate_mean(changes, 0.0)
    return Scorecard(*decide_backdoor_verdict(outcomes, undefended, ground_truth.scope), metrics)
