"""Execution of a sweep's jobs. Each worker runs them in a child process, so a crash fails only one job."""

import logging
import logging.config
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedbench._internal.files import remove_temporary_files, report_full_disk
from fedbench._internal.hardware import Hardware
from fedbench._internal.identity import apply_resolved_settings, compute_job_id
from fedbench._internal.inputs import MANIFEST_NAME, find_named_paths, has_same_inputs, stamp_named_files
from fedbench._internal.migrations import migrate_config
from fedbench._internal.processes import exit_with_parent, tune_garbage_collector
from fedbench._internal.user_code import names_user_code
from fedbench.config import build_option
from fedbench.errors import UserError
from fedbench.job import run_job
from fedbench.reporting.result_file import read_latest, write_failure
from fedbench.sweeps.slots import build_worker_environment

UNFINISHED_MESSAGE = "The job was stopped, or is still running. Run the sweep again to resume from its checkpoint."

log = logging.getLogger(__name__)


def run_sweep_job(
    config: dict[str, Any], directory: Path, sweep_directory: Path, logging_config: dict[str, Any]
) -> dict[str, Any]:
    """Run one job unless it has already finished. A failure is recorded, and raised only if it cannot be written.

    Args:
        config: The job's resolved config.
        directory: The job's output directory.
        sweep_directory: The directory of the sweep.
        logging_config: The argument of `logging.config.dictConfig` in the child process.

    Returns:
        The content of the job's `result.json`. It is empty on the nonzero ranks of srun or torchrun.
    """
    hardware = _build_hardware(config)
    environment = build_worker_environment(hardware, sweep_directory)
    if multiprocessing.current_process().name != "MainProcess":
        environment["TQDM_DISABLE"] = "1"  # the progress bars of concurrent jobs would overwrite each other
    executor = _get_executor(**environment)
    if hardware.external_rank:
        executor.submit(serve_external_rank, hardware).result()
        return {}
    with report_full_disk(directory), FileLock(directory / ".lock"):
        if _is_finished(outcome := read_latest(directory), config, directory, sweep_directory):
            log.info("%s has already finished", directory.name)
            if hardware.external_rank is not None:
                executor.submit(_release_external_ranks, hardware).result()
            return outcome
        remove_temporary_files(directory)
        write_failure(directory, UserError(UNFINISHED_MESSAGE), config)
        try:
            is_reusable = executor.submit(
                _run_job_in_child, config, directory, sweep_directory, logging_config
            ).result()
        except BrokenProcessPool as error:
            is_reusable = False
            crash = UserError("The job's process died. If it ran out of memory, lower hardware.workers.")
            crash.__cause__ = error
            write_failure(directory, crash.with_traceback(error.__traceback__), config)
        except KeyboardInterrupt:
            executor.terminate_workers()  # otherwise this process would wait at exit for the job to finish
            raise
        if not is_reusable:
            _get_executor.cache_clear()
            executor.shutdown()
        outcome = read_latest(directory)
    log.info("%s: %s. %s", directory.name, outcome["status"], outcome.get("error") or outcome["summary"])
    return outcome


def connect_external_ranks(hardware: Hardware) -> AbstractContextManager[None]:
    """On rank 0, connect to the other ranks of `hardware` if srun or torchrun started them, and release them on exit.

    Enter it before anything that can fail, or the other ranks would wait for a job that has already failed.
    """
    if hardware.external_rank is None:
        return nullcontext()
    from fedbench.federation.executors.process_group import start_worker_pool

    return start_worker_pool(hardware)


def serve_external_rank(hardware: Hardware) -> None:
    """Train clients on `hardware` as a nonzero rank of srun or torchrun, until rank 0 releases this process."""
    from fedbench.federation.executors.process_group import serve_as_worker

    serve_as_worker(hardware)


def _release_external_ranks(hardware: Hardware) -> None:
    with connect_external_ranks(hardware):
        pass


def _build_hardware(config: dict[str, Any]) -> Hardware:
    with suppress(UserError):  # the job reports invalid settings itself
        return build_option("hardware", config)
    return Hardware()


def _is_finished(outcome: dict[str, Any], config: dict[str, Any], directory: Path, sweep: Path) -> bool:
    used_config = apply_resolved_settings(migrate_config(config), outcome.get("resolved_settings", {}))
    if outcome["status"] != "ok" or compute_job_id(outcome["config"]) != compute_job_id(used_config):
        return False
    if outcome.get("inputs") != stamp_named_files(config, sweep):
        return False
    if (directory / MANIFEST_NAME).exists():
        return has_same_inputs(directory, sweep)
    return not (find_named_paths(config) or names_user_code(config))  # whose own inputs would be unknown


@lru_cache(maxsize=1)
def _get_executor(**environment: str) -> ProcessPoolExecutor:
    """Return the worker's child process. It is reused across jobs, so that its imports are paid for once."""
    from joblib.externals.loky.backend import get_context  # the only start method that works in joblib's workers

    executor = ProcessPoolExecutor(1, get_context("loky"), _initialize_child, (environment,))
    # An exiting worker joins its children before it runs the atexit handlers.
    Finalize(executor, executor.shutdown, exitpriority=100)
    return executor


def _initialize_child(environment: dict[str, str]) -> None:
    tune_garbage_collector()
    exit_with_parent()
    os.environ.update(environment)


def _run_job_in_child(
    config: dict[str, Any], directory: Path, sweep_directory: Path, logging_config: dict[str, Any]
) -> bool:
    """Return whether the process can run another job. An unexpected error may have corrupted its CUDA context."""
    logging.config.dictConfig(logging_config)
    logging.raiseExceptions = False  # report a full disk once, not for every log record
    hardware = _build_hardware(config)
    try:
        with connect_external_ranks(hardware):
            run_job(config, directory, sweep_directory)
    except (Exception, SystemExit) as error:
        write_failure(directory, error, config, skippable=True)
        return isinstance(error, UserError) or hardware.device == "cpu"
    return True
