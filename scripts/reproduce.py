"""Compare each paper's headline result with fedbench's, and rewrite that section of the figures page.

It needs CelebA and speechocean762 in FEDBENCH_DATA. Finished runs in --out are reused, so delete that directory to
measure changed code.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_table import format_markdown_table
from reproduce_claims import PAPERS, Claim

from fedbench._internal.files import write_text
from fedbench.evaluation.metric import Metric, estimate_mean

SCRIPTS_DIRECTORY = Path(__file__).parent
START_MARKER, END_MARKER = "<!-- papers:start -->", "<!-- papers:end -->"
HEADER = ["Setting", "Metric", "Published", "Method", "Measured", "95% interval", "n", "Control", "Outcome"]
REACHED, BEATS_CONTROL = "reached", "beats its control"
FALLS_SHORT, WITHIN_INTERVAL, NOT_MEASURED = "**falls short**", "worse, within the interval", "**not measured**"

Results = dict[str, dict[str, Any]]  # the content of `result.json`, by command


@dataclass(frozen=True)
class Comparison:
    """One row of a table: the `measured` value of the option `method_name`, beside the paper's `claim`."""

    claim: Claim
    method_name: str
    measured: Metric

    @property
    def outcome(self) -> str:
        claim, measured = self.claim, self.measured
        if measured.value is None:
            return NOT_MEASURED
        sign = -1 if claim.lower_is_better else 1
        bounds = [sign * bound for bound in (measured.low, measured.high) if bound is not None]
        if claim.published is not None:
            if sign * measured.value >= sign * claim.published:
                return REACHED
            return WITHIN_INTERVAL if bounds and max(bounds) >= sign * claim.published else FALLS_SHORT
        if measured.control is None:
            return ""
        return BEATS_CONTROL if bounds and min(bounds) > sign * measured.control else FALLS_SHORT

    def format_value(self, value: float | None) -> str:
        digit_count = {"psnr": 1, "clean_dropped": 3}.get(self.claim.metric, 2)
        return "" if value is None else f"{value:z.{digit_count}f}"

    def format_cells(self) -> list[str]:
        claim, measured, format_value = self.claim, self.measured, self.format_value
        interval = "" if measured.low is None else f"{format_value(measured.low)} to {format_value(measured.high)}"
        claim_cells = [claim.setting, f"`{claim.metric}`", format_value(claim.published), f"`{self.method_name}`"]
        measured_cells = [format_value(measured.value), interval, str(measured.n), format_value(measured.control)]
        return [*claim_cells, *measured_cells, self.outcome]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/reproduce"))
    parser.add_argument("--page", type=Path, default=SCRIPTS_DIRECTORY.parent / "docs/reference/figures.md")
    options = parser.parse_args()

    split_page(options.page)  # so that a missing marker is reported before hours of runs
    commands = [command for claims in PAPERS.values() for command in list_commands(claims)]
    results = {command: load_or_run(options.out, command) for command in commands}
    before, after = split_page(options.page)
    write_text(options.page, f"{before}{START_MARKER}\n{render_section(results)}{END_MARKER}{after}")
    print(f"Updated {options.page}")
    if failed := [f"fedbench {command}" for command, result in results.items() if result["status"] != "ok"]:
        sys.exit("\n".join(["These runs failed:", *failed]))


def split_page(path: Path) -> tuple[str, str]:
    """Return the text of `path` before the start marker and after the end marker."""
    before, _, remainder = path.read_text(encoding="utf-8").partition(START_MARKER)
    _, end_marker, after = remainder.partition(END_MARKER)
    if not end_marker:
        sys.exit(f"{path} must contain {START_MARKER} followed by {END_MARKER}.")
    return before, after


def list_commands(claims: list[Claim]) -> list[str]:
    """Return the distinct commands that measure `claims`."""
    commands = (command for claim in claims for method in claim.methods for command in claim.list_commands(method))
    return list(dict.fromkeys(commands))


def get_run_directory(output_directory: Path, command: str) -> Path:
    return output_directory / re.sub(r"[^\w.]+", "-", command)


def load_or_run(output_directory: Path, command: str) -> dict[str, Any]:
    """Return the result of `fedbench COMMAND` on one thread, running it unless it has already succeeded."""
    directory = get_run_directory(output_directory, command)
    hardware_file = directory / "hardware.txt"  # marks success, and is per run because others may use another machine
    if not hardware_file.exists():
        print("fedbench", command, file=sys.stderr)
        overrides = ["hardware.threads=1", "logger=none", f"hydra.run.dir='{directory}'", *command.split()]
        if subprocess.run([sys.executable, "-m", "fedbench", *overrides], stdout=sys.stderr).returncode:
            return {"status": "failed", "metrics": {}}
        write_text(hardware_file, describe_hardware())
    result = json.loads((directory / "result.json").read_text(encoding="utf-8"))
    return result | {"hardware": hardware_file.read_text(encoding="utf-8")}


def describe_hardware() -> str:
    import torch

    if torch.cuda.is_available():
        return f"one GPU ({torch.cuda.get_device_name(0)})"
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    return f"one CPU thread ({match[1] if match else platform.machine()})"


def pool_seeds(results: Results, claim: Claim, method: str, metric_name: str) -> Metric:
    """Return the mean over the seeds of `claim`. It is empty if any seed failed, as the others' mean is biased."""
    commands = claim.list_commands(method)
    metrics = [Metric(**results[command]["metrics"].get(metric_name, {"value": None})) for command in commands]
    values = [metric.value for metric in metrics if metric.value is not None]
    if len(values) < len(metrics):
        return Metric(None, n=0)
    if len(metrics) == 1:
        return metrics[0]
    pooled = estimate_mean(values, fmean(metric.control or 0 for metric in metrics))
    assert pooled.low is not None and pooled.high is not None
    return replace(pooled, low=max(pooled.low, 0), high=min(pooled.high, 1))


def build_comparisons(results: Results, claims: list[Claim]) -> list[Comparison]:
    return [
        Comparison(claim, method.split()[0].partition("=")[2], pool_seeds(results, claim, method, claim.metric))
        for claim in claims
        for method in claim.methods
    ]


def describe_shortfalls(comparisons: list[Comparison]) -> list[str]:
    """Return one sentence per method, metric and unfavorable outcome."""
    details = defaultdict(list)
    for row in comparisons:
        if row.outcome in (FALLS_SHORT, WITHIN_INTERVAL, NOT_MEASURED):
            target = row.format_value(row.claim.published) or f"a control of {row.format_value(row.measured.control)}"
            values = "" if row.measured.value is None else f"{row.format_value(row.measured.value)} against {target} "
            details[f"`{row.method_name}`, `{row.claim.metric}`, {row.outcome}"].append(
                f"{values}({row.claim.setting})"
            )
    return [f"{subject}: {'; '.join(cases)}." for subject, cases in details.items()]


def render_section(results: Results) -> str:
    """Return the Markdown that belongs between the markers."""
    comparisons = {paper: build_comparisons(results, claims) for paper, claims in PAPERS.items()}
    machines = {
        f"{result['hardware']} with Python {result['versions']['python']} and torch {result['versions']['torch']}"
        for result in results.values()
        if result["status"] == "ok"
    }

    def format_results(paper: str) -> str:
        commands = "".join(f"fedbench {command}\n" for command in list_commands(PAPERS[paper]))
        table = format_markdown_table(HEADER, [row.format_cells() for row in comparisons[paper]])
        return f"{table}```sh\n{commands}```"

    def format_first_row_metric(paper: str, metric_name: str) -> str:
        claim = PAPERS[paper][0]
        value = pool_seeds(results, claim, claim.methods[0], metric_name).value
        return "unknown" if value is None else f"{value:.2f}"

    loader = FileSystemLoader(SCRIPTS_DIRECTORY)
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.get_template("reproduce.md.jinja").render(
        machines=sorted(machines),
        shortfalls={paper: describe_shortfalls(rows) for paper, rows in comparisons.items()},
        format_results=format_results,
        format_first_row_metric=format_first_row_metric,
    )


if __name__ == "__main__":
    main()
