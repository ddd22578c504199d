"""`summary.csv`, `report.html` and `tables/`, from any directory of runs."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from fedbench._internal.files import encode_text
from fedbench._internal.inputs import find_named_paths
from fedbench.errors import UserError
from fedbench.evaluation.figures import Plot, Table
from fedbench.reporting.output_directory import OutputDirectory
from fedbench.reporting.pages import render_page
from fedbench.reporting.result_file import REPORT_NAME, RESULT_NAME, read_own_report
from fedbench.reporting.table_formats import encode_csv, render_latex, render_markdown
from fedbench.sweeps.cells import build_cells
from fedbench.sweeps.defense_summary import recommend_defense, summarize_defenses
from fedbench.sweeps.figures import build_image_strips, plot_settings, plot_trade_offs
from fedbench.sweeps.runs import Run, group_by, read_runs
from fedbench.sweeps.tables import build_attack_table, build_defense_table, build_metric_table, build_summary_table

MAX_ILLUSTRATED_SCENARIOS = 12
MAX_SETTING_PLOTS = 12
MAX_PRINTED_FAILURES = 10
SUMMARY_NAME = "summary.csv"
TABLE_FILE_NAME = re.compile(r"\d+-(defences|attacks)\.(csv|md|tex)|\d+-metrics\.(md|tex)")


@dataclass(frozen=True)
class Section:
    """The part of the report on one scenario."""

    name: str
    recommendation: list[str]
    main_tables: dict[str, Table]  # by the stem of their file names
    metric_tables: list[Table]
    plots: list[Plot]
    image_strips: dict[str, dict[str, Image.Image]]


def write_sweep_report(directory: Path) -> list[Run]:
    """Write the summary, report and tables of the runs under `directory`, print the recommendation, return the runs."""
    if (directory / RESULT_NAME).exists():
        raise UserError(f"{directory} is one run, which has its own report. Name the directory that holds the runs.")
    if not (runs := read_runs(directory)):
        raise UserError(f"There is no {RESULT_NAME} under {directory}.")
    scenarios = group_by((run for run in runs if run.config), Run.get_scenario_label)
    sections = [
        _build_section(name, group, has_figures=index < MAX_ILLUSTRATED_SCENARIOS)
        for index, (name, group) in enumerate(scenarios.items())
    ]
    counts = Counter(run.status for run in runs)
    statuses = ", ".join(f"{counts[status]} {status}" for status in ("ok", "failed", "skipped") if counts[status])
    values = {"sections": sections, "runs": runs, "setting_plots": plot_settings(runs)[:MAX_SETTING_PLOTS]}
    page = render_page("sweep.html.jinja", directory=directory, statuses=statuses, **values)
    report_path = _write_files(directory, runs, sections, page)

    for run in [run for run in runs if run.status == "failed"][:MAX_PRINTED_FAILURES]:
        print(f"Failed: {run.directory.name}: {run.outcome['error']}")
    for section in sections[:MAX_ILLUSTRATED_SCENARIOS]:
        for sentence in section.recommendation:
            print(f"{section.name}: {sentence}")
    print(f"Jobs: {statuses}.\nReport: {report_path}")
    return runs


def _build_section(name: str, runs: list[Run], *, has_figures: bool) -> Section:
    cells = build_cells(runs)
    summaries = summarize_defenses(cells)
    metric_names = dict.fromkeys(name for cell in cells for name in cell.metric_names)
    has_accuracy = any(summary.accuracy.value is not None for summary in summaries)
    return Section(
        name,
        recommend_defense(summaries),
        ({"defences": build_defense_table(summaries)} if has_accuracy else {}) | {"attacks": build_attack_table(cells)},
        [build_metric_table(name, cells) for name in metric_names],
        plot_trade_offs(summaries) if has_figures else [],
        build_image_strips(cells) if has_figures else {},
    )


def _write_files(directory: Path, runs: list[Run], sections: list[Section], page: str) -> Path:
    """Return the path of the report."""
    input_files = {path.resolve() for run in runs for path in find_named_paths(run.config)}
    # In a sweep directory without a ledger, fedbench's report shows that the other files are fedbench's too.
    has_report = bool(read_own_report(directory))
    output = OutputDirectory(directory, input_files, unlisted_names=[SUMMARY_NAME, REPORT_NAME] if has_report else [])
    table_names = [path.name for path in directory.glob("tables/*") if TABLE_FILE_NAME.fullmatch(path.name)]
    output.open_subdirectory("tables", table_names if has_report else []).replace_files(_encode_tables(sections))
    output.replace_files(
        {SUMMARY_NAME: encode_csv(build_summary_table(runs, directory)), REPORT_NAME: encode_text(page)}
    )
    return directory / output.renamed_outputs.get(REPORT_NAME, REPORT_NAME)


def _encode_tables(sections: list[Section]) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    for number, section in enumerate(sections, 1):
        contents |= {f"{number}-{stem}.csv": encode_csv(table) for stem, table in section.main_tables.items()}
        groups = {stem: [table] for stem, table in section.main_tables.items()} | {"metrics": section.metric_tables}
        for stem, group in groups.items():
            titled = [replace(table, caption=f"{section.name}, {table.name}. {table.caption}") for table in group]
            contents[f"{number}-{stem}.md"] = encode_text("\n".join(map(render_markdown, titled)))
            contents[f"{number}-{stem}.tex"] = encode_text("\n".join(map(render_latex, titled)))
    return contents
