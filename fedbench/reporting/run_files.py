"""The files of one run, other than `result.json`."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fedbench._internal.files import encode_text
from fedbench.evaluation.scorecard import Scorecard
from fedbench.reporting.output_directory import Content, OutputDirectory
from fedbench.reporting.rendering import encode_arrays, encode_images, render_report
from fedbench.reporting.result import Result
from fedbench.reporting.result_file import REPORT_NAME, has_finished_result, read_own_report
from fedbench.reporting.table_formats import encode_csv

UNSCORED_DIRECTORY = "unscored"
TABLE_REFERENCE = re.compile(r" (\w+\.csv) has all \d+ rows\.</p>")


def write_run_files(directory: Path, result: Result, config: dict[str, Any], input_files: Collection[Path]) -> Result:
    """Replace the files of an earlier run in `directory`, and return `result` with the outputs that were renamed.

    Args:
        directory: The run's output directory.
        result: The scored run.
        config: The config that was used.
        input_files: The real paths of the files that must not be changed.
    """
    output = _open_run_directory(directory, input_files)
    contents = _encode_files(result.card) | {"config.yaml": encode_text(OmegaConf.to_yaml(config))}
    renamed_outputs = {name: used for name in contents if (used := output.choose_name(name)) != name}
    subdirectories: dict[str, Mapping[str, Content]] = {
        "reconstructions": encode_images(result.card.reconstructions),
        "kept": _group_trees(result.card.kept),
        "models": _group_trees(result.card.model_files),
    }
    for name, files in subdirectories.items():
        (subdirectory := output.open_subdirectory(name)).replace_files(files)
        for file_name in files:
            used = f"{subdirectory.path.name}/{subdirectory.renamed_outputs.get(file_name, file_name)}"
            renamed_outputs |= {f"{name}/{file_name}": used} if used != f"{name}/{file_name}" else {}
    result = replace(result, renamed_outputs=renamed_outputs)
    output.replace_files(contents | {REPORT_NAME: encode_text(render_report(result, config))})
    (unscored := output.open_subdirectory(UNSCORED_DIRECTORY)).replace_files({})
    with suppress(OSError):
        unscored.path.rmdir()
    return result


def write_unscored_output(directory: Path, card: Scorecard, input_files: Collection[Path]) -> None:
    """Save an attack's output before it is scored. It never replaces the files of a finished run."""
    output = _open_run_directory(directory, input_files)
    if has_finished_result(directory):
        contents = _encode_files(card) | encode_images(card.reconstructions)
        output.open_subdirectory(UNSCORED_DIRECTORY).replace_files(contents)
    else:
        output.replace_files(_encode_files(card))
        output.open_subdirectory("reconstructions").replace_files(encode_images(card.reconstructions))


def _group_trees(files: dict[Path, bytes]) -> dict[str, Content]:
    """Return `files`, whose paths are relative, by top-level name."""
    entries: dict[str, Any] = {}
    for path, content in files.items():
        name, *remainder = path.parts
        if remainder:
            entries.setdefault(name, {})["/".join(remainder)] = content
        else:
            entries[name] = content
    return entries


def _encode_files(card: Scorecard) -> dict[str, bytes]:
    tables = {f"{table.name}.csv": encode_csv(table) for table in card.tables}
    return tables | ({"images.npz": encode_arrays(card.arrays)} if card.arrays else {})


def _open_run_directory(directory: Path, input_files: Collection[Path]) -> OutputDirectory:
    """In a run directory without a ledger, the report tells which files fedbench wrote."""
    report = read_own_report(directory)
    names = [REPORT_NAME, "config.yaml", "images.npz", *TABLE_REFERENCE.findall(report)] if report else []
    return OutputDirectory(directory, input_files, unlisted_names=names)
