"""The rules that turn metrics into a verdict."""

from collections.abc import Callable, Sequence
from typing import Literal

from fedbench.attacks.scope import UNDECLARED, Scope
from fedbench.evaluation.metric import Metric, estimate_mean

Verdict = Literal["leaks", "compromised", "no_leak_found", "inconclusive"]

SIGNIFICANCE = 0.05
MARGIN = 0.1  # an advantage in a rate that is smaller than this is not called a leak
MARGIN_DB = 1.0
MIN_POOLED_VICTIMS = 3
FAILS_UNDEFENDED = "the attack is not shown to work without a defense"
NOT_PROOF_OF_SAFETY = "This does not show that the data is safe."


def describe_failure(reason: str) -> str:
    """Return the summary of an attack that produced nothing to evaluate. `reason` is a clause."""
    return f"The attack failed: {reason}. {NOT_PROOF_OF_SAFETY}"


def describe_limitation(limitation: str) -> str:
    """Return the sentence that says why an attack's failure excludes no leak. `limitation` is a clause."""
    return f"This does not rule out a leak, because {limitation}."


def decide_negative_verdict(
    finding: str, scope: Scope | None, margin: str, find_limitation: Callable[[], str | None]
) -> tuple[Verdict, str]:
    """Return the verdict and summary of an attack that did not outperform its control.

    No other built-in function gives a single run `no_leak_found`.

    Args:
        finding: The sentence that reports the attack's metrics.
        scope: What the attack declares that it can exclude.
        margin: The bound under which the attack must stay, as a noun phrase.
        find_limitation: Returns, as a clause, any other reason why no leak is excluded. It may run attacks, so it is
            called only if `scope` allows `no_leak_found`.
    """
    scope = scope or UNDECLARED
    if limitation := scope.limitation or find_limitation():
        return "inconclusive", f"{finding} {describe_limitation(limitation)}"
    return "no_leak_found", (
        f"{finding} The attack is the strongest of its kind, adapts to the defense and works without it. "
        f"This excludes {scope.leak}, beyond {margin}, and no other kind of leak."
    )


def decide_pooled_verdict(
    runs: Sequence[dict[str, Metric]], *, client_count: int | None, can_exclude_leak: bool
) -> Verdict:
    """Return the verdict on reconstruction attacks that are inconclusive one by one. Each seed is another victim.

    Args:
        runs: The metrics of each seed. The verdict on any other kind of attack is `inconclusive`.
        client_count: The federation's size. Samples that resemble nobody are nearest to the victim once in that many.
        can_exclude_leak: Whether the attack works without the defense, and its scope has no limitation.
    """

    def estimate_advantage(name: str, chance: float = 0) -> Metric:
        metrics = [run.get(name, Metric(None)) for run in runs]
        is_complete = all(metric.value is not None and metric.control is not None for metric in metrics)
        return estimate_mean([compute_advantage(metric, chance) for metric in metrics] if is_complete else [])

    def is_below_margin(advantage: Metric) -> bool:
        return advantage.high is not None and advantage.high < MARGIN

    names = {name for run in runs for name in run}
    if "victim_rate" not in names or len(runs) < MIN_POOLED_VICTIMS:
        return "inconclusive"
    advantages = [
        estimate_advantage("victim_rate", 1 / client_count if client_count else 0),
        estimate_advantage("exposed"),
    ]
    if any((advantage.low or 0) > MARGIN / 2 for advantage in advantages):
        return "leaks"
    if "link_accuracy" in names:
        advantages.append(estimate_advantage("link_accuracy"))
    return "no_leak_found" if can_exclude_leak and all(map(is_below_margin, advantages)) else "inconclusive"


def compute_advantage(metric: Metric, chance: float = 0) -> float:
    """Return the value of `metric` minus its control, or minus `chance` if that is larger."""
    return (metric.value or 0) - max(metric.control or 0, chance)
