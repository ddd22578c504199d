"""The summary printed after a run."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from fedbench.reporting.table_formats import METRIC_HEADINGS, format_metric_row

if TYPE_CHECKING:
    from fedbench.reporting.result import Result


def print_summary(result: Result, directory: Path | str) -> None:
    """Print the metrics and verdict of `result`, and the path of its report in `directory`."""
    card, console = result.card, Console(markup=False, highlight=False, emoji=False)
    table = Table(*METRIC_HEADINGS, box=box.SIMPLE_HEAD)
    for name, metric in card.metrics.items():
        table.add_row(*format_metric_row(name, metric))
    console.print(table)
    for name, guarantee in result.guarantees.items():
        console.print(f"{name}: {guarantee.sentence}")
    console.print("Seconds:", ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in result.seconds.items()))
    if result.threat_model:
        console.print(f"Threat model: {result.threat_model.describe()}")
    console.print(f"Verdict: {card.verdict or 'none'}. {card.sentence}", style="bold")
    console.print(f"Report: {Path(directory) / 'report.html'}", soft_wrap=True)
