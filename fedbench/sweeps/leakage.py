"""One scale for the harm that any attack does. `outcome` is always the content of a `result.json`."""

from contextlib import suppress
from dataclasses import fields
from typing import Any

from fedbench.errors import UserError
from fedbench.evaluation.metric_specs import MetricSpec, find_spec, select_specs


def read_specs(*outcomes: dict[str, Any]) -> dict[str, MetricSpec]:
    """Return the specs of the metrics in `outcomes`, by name. A stored spec that is invalid is ignored."""
    stored_specs = []
    for stored in (stored for outcome in outcomes for stored in outcome.get("metric_specs") or ()):
        with suppress(TypeError, ValueError):
            arguments = {field.name: stored[field.name] for field in fields(MetricSpec) if field.name in stored}
            stored_specs.append(MetricSpec(**arguments))
    return select_specs({name for outcome in outcomes for name in outcome["metrics"]}, stored_specs)


def get_headline(outcome: dict[str, Any]) -> str | None:
    """Return the name of the headline metric of `outcome`, if it has one."""
    spec = find_spec(read_specs(outcome), "headline")
    return spec.name if spec else None


def compute_leakage(outcome: dict[str, Any]) -> float | None:
    """Return the leakage of `outcome`: 0 at or below the attack's control, and 1 at a perfect score."""
    leakage = _compute_signed_leakage(outcome)
    return None if leakage is None else max(leakage, 0.0)


def get_objective(outcome: dict[str, Any], name: str) -> float | None:
    """Return the metric `name` of `outcome` for a search, or None if it has no value.

    `leakage` is negative below the control, where a search still needs a gradient.
    """
    metrics = outcome["metrics"]
    if name == "leakage":
        return _compute_signed_leakage(outcome)
    if name not in metrics and get_headline(outcome):
        raise UserError(f"objective={name} is not among this job's metrics: leakage, {', '.join(metrics)}.")
    return metrics.get(name, {}).get("value")


def _compute_signed_leakage(outcome: dict[str, Any]) -> float | None:
    metrics = outcome["metrics"]
    leakages = (
        spec.compute_leakage(metrics[name].get("value"), metrics[name].get("control"))
        for name, spec in read_specs(outcome).items()
        if "leakage" in spec.roles
    )
    return max((leakage for leakage in leakages if leakage is not None), default=None)
