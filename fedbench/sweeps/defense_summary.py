"""How each defense of a scenario performs against its worst attack, and which one to recommend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fedbench.evaluation.metric import Metric
from fedbench.evaluation.metric_specs import find_spec
from fedbench.evaluation.verdict import MARGIN
from fedbench.reporting.table_formats import format_number
from fedbench.sweeps.cells import HARM_VERDICTS, Cell
from fedbench.sweeps.runs import Run, group_by, is_number

CONCLUSIVE_VERDICTS = (*HARM_VERDICTS, "no_leak_found")
SEVERITY = {None: 0, "no_leak_found": 1, "inconclusive": 2, "not run": 3, "failed": 4} | dict.fromkeys(HARM_VERDICTS, 5)


@dataclass(frozen=True)
class DefenseSummary:
    """The outcome of all attacks under one defense.

    Attributes:
        defense: The defense's label.
        example_run: Any run under this defense.
        worst: The attack with the most severe verdict, and then the most leakage.
        accuracy: The quality of the model trained under this defense.
        cost: The accuracy lost against the clean baseline.
        epsilon: The largest privacy budget of its runs. None if any has no guarantee.
        has_learned: Whether that model is accurate enough to be of use.
        excluded_leaks: The kinds of leak for which the verdict is `no_leak_found`.
    """

    defense: str
    example_run: Run
    worst: Cell
    accuracy: Metric
    cost: Metric
    epsilon: float | None
    has_learned: bool
    excluded_leaks: tuple[str, ...]

    @property
    def verdict(self) -> str | None:
        return self.worst.verdict

    @property
    def is_effective(self) -> bool:
        return self.verdict == "no_leak_found"

    @property
    def has_evidence(self) -> bool:
        """False if every attack that ran fails without a defense too."""
        return _is_evidence(self.worst)

    @property
    def leakage(self) -> Metric:
        return self.worst.leakage if self.has_evidence else Metric(None, n=0)

    @property
    def error_rate(self) -> float | None:
        return None if self.accuracy.value is None else 1 - self.accuracy.value


def summarize_defenses(cells: Sequence[Cell]) -> list[DefenseSummary]:
    """Return a summary of each defense among the `cells` of one scenario.

    Attacks may use different models, so accuracy comes from the runs of the attack whose federation is most accurate.
    That is the same attack for all defenses, except those under which it has no finished run.
    """
    applicable = [cell for cell in cells if cell.verdict != "skipped"]
    by_attack = group_by(applicable, lambda cell: cell.attack)
    reference = max(by_attack, key=lambda name: max(cell.accuracy.value or 0 for cell in by_attack[name]), default=None)
    summaries = []
    for defense, group in group_by(applicable, lambda cell: cell.defense).items():
        attempted = {cell.attack for cell in cells if cell.defense == defense}
        not_run = [
            Cell(attack, defense, [], fails_undefended=first.fails_undefended)
            for attack, (first, *_) in by_attack.items()
            if attack not in attempted and first.verdict
        ]
        best = max(
            group, key=lambda cell: (bool(cell.finished_runs), cell.attack == reference, cell.accuracy.value or 0)
        )
        cost = best.find_metric("cost")
        if cost.value is None and defense == "none" and best.finished_runs:
            cost = Metric(0.0)
        budgets = [run.metrics.get("epsilon", {}).get("value") for cell in group for run in cell.finished_runs]
        epsilon = None if None in budgets else max((budget or 0.0 for budget in budgets), default=None)
        leaks = tuple(dict.fromkeys(cell.leak for cell in group if cell.leak and cell.verdict == "no_leak_found"))
        worst, run = _find_worst_attack(group + not_run), group[0].runs[0]
        summaries.append(DefenseSummary(defense, run, worst, best.accuracy, cost, epsilon, _has_learned(best), leaks))
    return summaries


def find_pareto_front(
    summaries: Sequence[DefenseSummary],
    get_cost: Callable[[DefenseSummary], float | None] = lambda summary: summary.error_rate,
) -> list[DefenseSummary]:
    """Return the `summaries` that are Pareto-optimal in leakage and `get_cost`, by increasing cost.

    A defense is omitted if its model has not learned or its verdict is inconclusive, as low leakage then shows nothing.
    """
    points = [
        (cost, leakage, index)
        for index, summary in enumerate(summaries)
        if summary.has_learned and summary.verdict in CONCLUSIVE_VERDICTS
        if (cost := get_cost(summary)) is not None and (leakage := summary.leakage.value) is not None
    ]
    front, min_leakage = [], math.inf
    for _, leakage, index in sorted(points):
        if leakage < min_leakage:
            front.append(summaries[index])
            min_leakage = leakage
    return front


def recommend_defense(summaries: Sequence[DefenseSummary]) -> list[str]:
    """Return the sentences that recommend one of `summaries`, or that say why none is recommended."""
    attacked = [summary for summary in summaries if summary.verdict]
    defended = [summary for summary in attacked if summary.defense != "none"]
    if not defended or all(summary.accuracy.value is None for summary in attacked):
        return []
    effective = [summary for summary in attacked if summary.is_effective]
    if usable := [summary for summary in effective if summary.has_learned]:
        best = max(usable, key=lambda summary: summary.accuracy.value or 0)
        choice = f"Use {best.defense}: it is the most accurate defense under which no attack found a leak."
        scope = f"This excludes only {'; and '.join(best.excluded_leaks)}."
        return [f"{choice} {_describe_accuracy(best)} {scope}", *_describe_weakest_settings(attacked)]

    finding = f"No attack found a leak under {', '.join(summary.defense for summary in effective)}"
    if not effective:
        sentence = "No defense in this sweep was shown to stop every attack."
    elif not any(summary.has_learned for summary in attacked):
        sentence = f"{finding}. The models learn too little to recommend a defense: try experiment=protection."
    else:
        accuracies = ", ".join(format_number(summary.accuracy.value) for summary in effective)
        sentence = (
            f"No defense is recommended. {finding}, but the model then learns too little (accuracy {accuracies})."
        )
    undecided = [_describe_undecided(summary) for summary in defended if summary.verdict not in CONCLUSIVE_VERDICTS]
    return [f"{sentence} Inconclusive: {'; '.join(undecided)}." if undecided else sentence]


def _find_worst_attack(cells: Sequence[Cell]) -> Cell:
    """Any leak counts. An inconclusive baseline attack counts only if no strongest attack ran."""
    candidates = [cell for cell in cells if cell.verdict and _is_evidence(cell)]
    if any(cell.leak for cell in candidates):
        candidates = [cell for cell in candidates if cell.leak or cell.failure_count or cell.verdict != "inconclusive"]
    candidates = candidates or [cell for cell in cells if cell.runs]
    return max(candidates, key=lambda cell: (SEVERITY[cell.verdict], cell.leakage.value or 0))


def _is_evidence(cell: Cell) -> bool:
    """An attack that fails undefended says nothing about a defense, unless it is conclusive under that defense."""
    return not cell.fails_undefended or cell.verdict in CONCLUSIVE_VERDICTS


def _has_learned(cell: Cell) -> bool:
    spec, accuracy, control = find_spec(cell.specs, "quality"), cell.accuracy.value, cell.accuracy.control or 0
    if spec is None or accuracy is None:
        return False
    return accuracy > (control / 2 if spec.has_baseline_control else control + min(MARGIN, (1 - control) / 2))


def _describe_undecided(summary: DefenseSummary) -> str:
    if not summary.has_evidence:
        return f"{summary.defense} (no attack in this sweep succeeds even without a defense)"
    worst = summary.worst
    cause = f", as {worst.limitation}" if worst.limitation and worst.verdict == "inconclusive" else ""
    return f"{summary.defense} ({worst.attack}: {worst.verdict}{cause})"


def _describe_weakest_settings(summaries: Sequence[DefenseSummary]) -> list[str]:
    """For each setting that was swept from harm at one end to none at the other, name its weakest effective value."""
    steps = [
        (key, value, summary)
        for summary in summaries
        for key, value in summary.example_run.settings.items()
        if key.startswith("defense.") and is_number(value)
    ]
    sentences = []
    for group in group_by(steps, lambda step: (step[0], step[2].example_run.get_defense_label(step[0]))).values():
        ascending = [summary for _, _, summary in sorted(group, key=lambda step: step[1])]
        for series in (ascending, ascending[::-1]):
            effective = list(takewhile(lambda summary: summary.is_effective, series))
            usable = [summary for summary in effective if summary.has_learned]
            if not usable or series[-1].is_effective or not any(summary.verdict in HARM_VERDICTS for summary in series):
                continue
            sentence = (
                f"The weakest setting with no leak found is {usable[-1].defense}. {_describe_accuracy(usable[-1])}"
            )
            weaker = [summary.defense for summary in series[len(effective) :] if summary.verdict not in HARM_VERDICTS]
            sentences.append(f"{sentence} Weaker but inconclusive: {', '.join(weaker)}." if weaker else sentence)
    return sentences


def _describe_accuracy(summary: DefenseSummary) -> str:
    cost = "" if summary.cost.value is None else f", at a cost of {format_number(summary.cost.value)}"
    return f"Accuracy is {format_number(summary.accuracy.value)}{cost}."
