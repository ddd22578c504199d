"""The `fedbench` command. It imports no heavy library until the config has been validated."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from fedbench._internal import processes
from fedbench._internal.catalog import CONFIG_PACKAGE, list_options
from fedbench._internal.files import lock_output_directory
from fedbench._internal.overrides import quote_override
from fedbench._internal.plugins import register_config_directories
from fedbench.cli.completion import handle_completion_request
from fedbench.cli.error_formatting import USER_ERRORS, format_error
from fedbench.cli.help import format_help
from fedbench.config import add_origin, build_option, resolve_config
from fedbench.errors import EXIT_CODE, PREFIX, UserError
from fedbench.job import run_job
from fedbench.reporting.terminal import print_summary
from fedbench.sweeps.launching import finalize_sweep, register_resolvers, run_in_sweep
from fedbench.sweeps.overrides import force_swept_overrides
from fedbench.sweeps.worker import connect_external_ranks, serve_external_rank

type TaskFunction = Callable[[DictConfig], float | None]


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    show_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    is_composed = False
    processes.tune_garbage_collector()
    if parent_pid := os.environ.pop(processes.PARENT_PID_VARIABLE, None):
        processes.exit_with_parent(int(parent_pid))

    def run_task(config: DictConfig) -> float | None:
        nonlocal is_composed
        is_composed = True
        return _run_config(config, show_traceback)

    try:
        _dispatch_command(sys.argv[1:], run_task)
    except KeyboardInterrupt as interrupt:
        processes.terminate_children()
        sys.exit(143 if isinstance(interrupt, processes.Terminated) else 130)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not is_composed:  # as in `fedbench --help | head`
            sys.exit(141)
        if show_traceback or (is_composed and not isinstance(error, USER_ERRORS)):
            raise
        _exit_with_error(error)


def _dispatch_command(arguments: list[str], run_task: TaskFunction) -> None:
    if arguments[:1] == ["report"]:
        _run_report_command(arguments[1:])
    elif arguments == ["--version"]:  # Hydra would print its own version
        print(f"fedbench {version('fedbench')}")
    elif (completions := handle_completion_request(arguments)) is not None:
        print(completions, end="\n" if completions else "")
    else:
        # Hydra 1.3 passes argparse a lazy help text, which Python 3.14's validation rejects.
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
        options = get_args_parser().parse_intermixed_args(arguments)
        if options.config_dir and not Path(options.config_dir).is_dir():
            raise UserError(f"The config directory {options.config_dir} does not exist.")
        if options.help:
            print(format_help(list_options(options.config_dir)))
            return
        overrides = force_swept_overrides(list(map(quote_override, options.overrides)), options.config_dir)
        flags = [text for text in arguments if text not in options.overrides]
        sys.argv[1:] = [*overrides, *flags]  # Hydra requires contiguous overrides
        _launch_hydra(run_task)


def _launch_hydra(run_task: TaskFunction) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra propagate exceptions to `main`
    logging.raiseExceptions = False  # report a full disk once, not for every log record
    register_resolvers()
    try:
        hydra.main(config_path=f"pkg://{CONFIG_PACKAGE}", config_name="config", version_base="1.3")(run_task)()
    finally:
        failure_count = finalize_sweep()
    if failure_count:
        sys.exit(1)


def _run_config(config: DictConfig, show_traceback: bool) -> float | None:
    register_config_directories(hydra_config := HydraConfig.get())
    config, output_directory = add_origin(config, hydra_config), Path(hydra_config.runtime.output_dir)
    if hydra_config.mode == RunMode.MULTIRUN:
        return run_in_sweep(config, output_directory, hydra_config)
    try:
        if (hardware := build_option("hardware", resolve_config(config))).external_rank:
            serve_external_rank(hardware)
        else:
            with connect_external_ranks(hardware), lock_output_directory(output_directory):
                print_summary(run_job(config, output_directory), output_directory)
    except USER_ERRORS as error:
        if show_traceback:
            raise
        _exit_with_error(error)  # before Hydra prints a line of its own
    return None


def _run_report_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("fedbench report", description="Summarize all runs under a directory.")
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args(arguments).directory
    from fedbench.sweeps.report import write_sweep_report

    write_sweep_report(directory.expanduser().absolute())


def _exit_with_error(error: Exception) -> NoReturn:
    print(PREFIX + format_error(error), file=sys.stderr)
    sys.exit(EXIT_CODE)
