"""The quality of the trained model, and what an attack or a defense cost."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from fedbench.data.population import Population
from fedbench.evaluation.evaluator import check_registration
from fedbench.evaluation.metric import Metric, estimate_mean, estimate_rate
from fedbench.evaluation.metric_specs import CLASSIFICATION_METRICS, FEDERATION_METRICS, RECOGNITION_METRICS, MetricSpec
from fedbench.evaluation.scorecard import Scorecard
from fedbench.federation.rounds import Federation
from fedbench.tasks.speech import Speech, Transcription

EMPTY_OUTPUT_ERROR_RATE = 1.0

_evaluator_types: dict[type, type[QualityEvaluator]] = {}


class QualityEvaluator(ABC):
    """Evaluates the models of one task. A subclass that sets `task_type` is registered when it is defined.

    Attributes:
        task_type: The task's class. A task without an evaluator is evaluated as classification.
        metrics: The declarations of the metrics that it reports.
    """

    task_type: ClassVar[type]
    metrics: ClassVar[Sequence[MetricSpec]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "task_type" in vars(cls):
            check_registration(cls, cls.task_type)
            _evaluator_types[cls.task_type] = cls

    @abstractmethod
    def evaluate_model(self, model: nn.Module, baseline: nn.Module | None, population: Population) -> dict[str, Metric]:
        """Return the metrics of `model` on `population.test`, and its cost against the clean `baseline`, if any."""


def add_quality_metrics(
    card: Scorecard, federation: Federation, baseline: Federation | None, population: Population
) -> Scorecard:
    """Return `card` with the model quality, communication and privacy budget of a trained federation.

    Args:
        card: The evaluation so far.
        federation: The trained federation.
        baseline: The same federation with no attack and no defense, if that differs.
        population: Its data and task.
    """
    is_filter_only = federation.screening.selections and not federation.round
    if len(population.test) and not is_filter_only:
        registered = (_evaluator_types[base] for base in type(population.task).__mro__ if base in _evaluator_types)
        evaluator = next(registered, ClassificationEvaluator)()
        quality = evaluator.evaluate_model(federation.model, baseline.model if baseline else None, population)
        card = card.add_metrics(quality, evaluator.metrics)
    metrics = {}
    if not federation.recipe.central:
        metrics["bytes_sent"] = Metric(
            federation.aggregator.bytes_sent, control=(baseline or federation).aggregator.bytes_sent
        )
    if federation.defenses:
        metrics["epsilon"] = Metric(None)  # unless a defense states a guarantee
    metrics |= {name: Metric(guarantee.epsilon) for name, guarantee in federation.guarantees().items()}
    return card.add_metrics(metrics, FEDERATION_METRICS)


class ClassificationEvaluator(QualityEvaluator):
    """Measures the accuracy of a classifier."""

    metrics = CLASSIFICATION_METRICS

    def evaluate_model(self, model: nn.Module, baseline: nn.Module | None, population: Population) -> dict[str, Metric]:
        test = population.test

        def compute_accuracies(model: nn.Module) -> Tensor:
            is_correct = population.task.evaluate(model, test.to(next(model.parameters()).device))["accuracy"]
            return average_by_person(is_correct.cpu(), test.labels, population)

        accuracies, majority_rate = compute_accuracies(model), test.labels.bincount().max().item() / len(test)
        metrics = {"accuracy": estimate_rate(accuracies.mean().item(), len(accuracies), majority_rate)}
        if baseline is not None:
            metrics["accuracy_drop"] = estimate_mean((compute_accuracies(baseline) - accuracies).tolist(), 0.0)
        return metrics


class RecognitionEvaluator(QualityEvaluator):
    """Measures the error rates of a speech recognizer."""

    task_type = Transcription
    metrics = RECOGNITION_METRICS

    def evaluate_model(self, model: nn.Module, baseline: nn.Module | None, population: Population) -> dict[str, Metric]:
        evaluate = population.task.evaluate
        rates = evaluate(model, population.test)
        metrics = estimate_error_rates(rates)
        for name, metric in estimate_error_rates(evaluate(model, Speech.join(population.clients))).items():
            metrics[f"{name}_trained"] = replace(metric, control=metrics[name].value)
        if baseline is not None:
            for name, baseline_rates in evaluate(baseline, population.test).items():
                metrics[f"{name}_increase"] = estimate_mean((rates[name] - baseline_rates).tolist(), 0.0)
        return metrics


def average_by_person(values: Tensor, labels: Tensor, population: Population) -> Tensor:
    """Return independent samples: `values`, or their means by `labels` if the classes of `population` are people."""
    if not population.classes_are_people:
        return values.double()
    _, person = labels.unique(return_inverse=True)
    return person.bincount(values.double()) / person.bincount()


def estimate_error_rates(rates: dict[str, Tensor]) -> dict[str, Metric]:
    """Return the mean of each of `rates`, which hold one error rate per speaker."""
    means = {name: estimate_mean(values.tolist(), EMPTY_OUTPUT_ERROR_RATE) for name, values in rates.items()}
    return {name: replace(metric, low=metric.low and max(metric.low, 0)) for name, metric in means.items()}
