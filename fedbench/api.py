"""Runs and sweeps from scripts and notebooks."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedbench._internal.files import lock_output_directory
from fedbench._internal.overrides import quote_value
from fedbench._internal.processes import PARENT_PID_VARIABLE
from fedbench.config import compose
from fedbench.errors import EXIT_CODE, PREFIX, UserError
from fedbench.job import run_job

if TYPE_CHECKING:
    from fedbench.reporting.result import Result


def run(overrides: Sequence[str], folder: Path | str, *, config_dir: Path | str | None = None) -> Result:
    """Run one job in this process, as `fedbench OVERRIDES` does.

    Args:
        overrides: Command-line overrides, such as `["dataset=att", "seed=3"]`.
        folder: The output directory.
        config_dir: A directory of your own options.
    """
    config, output_directory = compose(overrides, config_dir), Path(folder).expanduser()
    with lock_output_directory(output_directory):
        return run_job(config, output_directory)


def sweep(
    overrides: Sequence[str], folder: Path | str, *, config_dir: Path | str | None = None
) -> list[dict[str, Any]]:
    """Run a sweep, as `fedbench -m OVERRIDES` does, and return the rows of `summary.csv`, failed jobs included.

    Args:
        overrides: Command-line overrides, such as `["defense=none,noise", "seed=0,1"]`.
        folder: The sweep's directory. Finished jobs in it are not run again.
        config_dir: A directory of your own options.
    """
    from fedbench.sweeps.runs import read_runs
    from fedbench.sweeps.tables import build_summary_table

    folder = Path(folder).expanduser().absolute()
    flags = [f"--config-dir={Path(config_dir).expanduser()}"] if config_dir else []
    _run_command("-m", *flags, *overrides, f"hydra.sweep.dir={quote_value(folder)}")
    table = build_summary_table(read_runs(folder), folder)
    return [dict(zip(table.headings, row, strict=True)) for row in table.rows]


def _run_command(*arguments: str) -> None:
    """Run `fedbench` in a subprocess, since Hydra's launchers take over the arguments, the logging and the signals."""
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    environment[PARENT_PID_VARIABLE] = str(os.getpid())
    command, lines = [sys.executable, "-m", "fedbench", *arguments], []
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                print(line, end="")  # a notebook shows only what goes through sys.stdout
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    output = "".join(lines)
    if process.returncode == EXIT_CODE:
        raise UserError(output.rpartition(PREFIX)[2].strip())
    if process.returncode and "\nReport: " not in output:  # failed jobs are in the report, and no error here
        raise subprocess.CalledProcessError(process.returncode, command, output)
