"""Metrics as text, and tables as CSV, Markdown and LaTeX. A cell's content never becomes markup or a formula."""

import csv
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedbench._internal.files import encode_text
from fedbench.evaluation.figures import Table

if TYPE_CHECKING:
    from fedbench.evaluation.metric import Metric

METRIC_HEADINGS = ("metric", "value", "control", "95% interval", "n")
# Where semicolons or tabs separate cells, a spreadsheet starts one after each of them and after each line break.
FORMULA_START = re.compile(r"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@])""")
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = {symbol: f"\\{symbol}" for symbol in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after a line break it would open an option
    "*": "{*}",
    "±": r"$\pm$",
}


def format_number(value: float | None) -> str:
    """Return `value` with three decimals or significant digits, or a dash for None."""
    if value is None:
        return "-"
    return f"{value:.3g}" if abs(value) >= 10 or 1e-9 < abs(value) < 0.001 else f"{value:.3f}"


def format_metric(metric: Metric) -> str:
    """Return `metric` as `value [low, high] (control)`, without the parts that it lacks."""
    if metric.value is None:
        return "-"
    interval = "" if metric.low is None else f" [{format_number(metric.low)}, {format_number(metric.high)}]"
    control = "" if metric.control is None else f" ({format_number(metric.control)})"
    return format_number(metric.value) + interval + control


def format_metric_row(name: str, metric: Metric) -> tuple[str, ...]:
    """Return the cells under `METRIC_HEADINGS` for the `metric` called `name`."""
    interval = "-" if metric.low is None else f"{format_number(metric.low)} to {format_number(metric.high)}"
    return name, format_number(metric.value), format_number(metric.control), interval, str(metric.n)


def encode_csv(table: Table) -> bytes:
    """Return `table` as a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in (table.headings, *table.rows))
    return encode_text(text.getvalue())


def render_markdown(table: Table) -> str:
    """Return `table` as Markdown, below its caption."""
    rows = [[_escape_markdown(cell) for cell in row] for row in _format_cells(table)]
    rows.insert(1, ["---"] * len(table.headings))
    caption = f"{_escape_markdown(table.caption)}\n\n" if table.caption else ""
    return caption + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def render_latex(table: Table) -> str:
    """Return `table` as LaTeX that needs the booktabs package."""
    escapes = str.maketrans(LATEX_ESCAPES)
    heading, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in _format_cells(table))
    opening = [r"\begin{table}", rf"\caption{{{table.caption.translate(escapes)}}}"]
    opening.append(rf"\begin{{tabular}}{{{'l' * len(table.headings)}}}")
    closing = [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join([*opening, r"\toprule", heading, r"\midrule", *body, *closing])


def _escape_formula(cell: str | float | None) -> str | float | None:
    return FORMULA_START.sub("'", cell) if isinstance(cell, str) and cell != "-" else cell


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def _format_cells(table: Table) -> list[Sequence[str]]:
    rows = (table.headings, *table.rows)
    return [["" if cell is None else " ".join(str(cell).split()) for cell in row] for row in rows]
