"""The tables of a sweep's report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fedbench.evaluation.figures import Table
from fedbench.evaluation.metric_specs import find_spec
from fedbench.reporting.table_formats import format_metric, format_number
from fedbench.sweeps.cells import Cell
from fedbench.sweeps.defense_summary import DefenseSummary, find_pareto_front
from fedbench.sweeps.leakage import compute_leakage
from fedbench.sweeps.runs import Run, format_value, is_number
from fedbench.sweeps.scopes import get_verdict

COLUMN_SUFFIXES = {"value": "", "low": "_low", "high": "_high", "n": "_n", "control": "_control"}
DEFENSE_HEADINGS = (
    "defense",
    "verdict",
    "worst attack",
    "leakage",
    "accuracy",
    "accuracy lost",
    "epsilon",
    "Pareto-optimal",
)


def build_summary_table(runs: Sequence[Run], directory: Path) -> Table:
    """Return `summary.csv`, with one row for each of `runs`, which lie under `directory`."""
    keys = sorted({key for run in runs for key in run.settings})
    names = list(dict.fromkeys(name for run in runs for name in run.metrics))
    headings = ["job", "status", "verdict", "attack", "defense", "dataset", "seed", *keys, "seconds", "leakage"]
    headings += [name + suffix for name in names for suffix in COLUMN_SUFFIXES.values()]
    rows = [
        [
            run.directory.relative_to(directory).as_posix(),
            run.status,
            get_verdict(run),
            run.get_choice("attack"),
            "+".join(run.defense_names) or "none",
            run.get_choice("dataset"),
            *(
                value if is_number(value) else format_value(value)
                for value in (run.seed, *(run.settings.get(key, "") for key in keys))
            ),
            run.outcome.get("seconds", {}).get("total"),
            compute_leakage(run.outcome),
            *(run.metrics.get(name, {}).get(part) for name in names for part in COLUMN_SUFFIXES),
            run.outcome.get("error"),
        ]
        for run in runs
    ]
    return Table("summary", "One row per job.", [*headings, "error"], rows)


def build_defense_table(summaries: Sequence[DefenseSummary]) -> Table:
    """Return a table with one row for each of `summaries`."""
    front = [summary.defense for summary in find_pareto_front(summaries)]
    rows = [
        (
            item.defense,
            item.verdict or "-",
            item.worst.attack if item.has_evidence else "-",
            *(format_metric(replace(metric, control=None)) for metric in (item.leakage, item.accuracy, item.cost)),
            format_number(item.epsilon),
            "yes" if item.defense in front else "",
        )
        for item in summaries
    ]
    caption = "Each defense against its worst attack. Leakage is 0 at the attack's control and 1 at a perfect score."
    return Table("defenses", caption, DEFENSE_HEADINGS, rows)


def build_attack_table(cells: Sequence[Cell]) -> Table:
    """Return the headline metric and the verdict of `cells`, by attack and defense."""

    def format_cell(cell: Cell) -> str:
        if not cell.finished_runs:
            return cell.verdict or ""
        seeds = f" in {cell.harm_count} of {len(cell.finished_runs)}" if cell.harm_count else ""
        headline = find_spec(cell.specs, "headline")
        parts = [
            f"{headline.name} {format_metric(cell.get_metric(headline.name))}" if headline else "",
            f"{cell.verdict}{seeds}" if cell.verdict else "",
            f"{cell.failure_count} failed" if cell.failure_count else "",
        ]
        return "; ".join(filter(None, parts)) or "-"

    return _pivot_cells("attacks", "Each attack's headline metric and verdict under each defense.", cells, format_cell)


def build_metric_table(name: str, cells: Sequence[Cell]) -> Table:
    """Return the metric `name` of `cells`, by attack and defense."""
    caption = next((cell.specs[name].description for cell in cells if name in cell.specs), "")
    return _pivot_cells(name, caption, cells, lambda cell: format_metric(cell.get_metric(name)))


def _pivot_cells(name: str, caption: str, cells: Sequence[Cell], format_cell: Callable[[Cell], str]) -> Table:
    """The rows are the attacks or the defenses, whichever are more."""
    entries = {(cell.attack, cell.defense): format_cell(cell) for cell in cells}
    attacks, defenses = (list(dict.fromkeys(labels)) for labels in zip(*entries, strict=True))
    if len(attacks) > len(defenses):
        rows = [[attack, *(entries.get((attack, defense), "") for defense in defenses)] for attack in attacks]
        return Table(name, caption, ["attack", *defenses], rows)
    rows = [[defense, *(entries.get((attack, defense), "") for attack in attacks)] for defense in defenses]
    return Table(name, caption, ["defense", *attacks], rows)
