"""The `fedbench` command, run in the test process to avoid starting an interpreter and importing torch again."""

import contextlib
import io
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedbench.cli.main import main
from fedbench.sweeps import worker
from fedbench.sweeps.job_registry import JobRegistry

PROCESS_WIDE_SETUP = (
    "hydra._internal.logging_config.configure_logging",
    "logging.config.dictConfig",
    "fedbench._internal.processes.tune_garbage_collector",
    "fedbench.sweeps.job_registry.catch_termination",
    "fedbench.sweeps.job_registry.tie_joblib_workers_to_parent",
)


def run_in_process(*arguments, directory):
    """Return what `subprocess.run` would. A sweep's jobs run in a thread, and log records go to `caplog`."""
    stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as executor:
        for name in PROCESS_WIDE_SETUP:
            patch.setattr(name, lambda *_: None)
        patch.setattr(worker, "_get_executor", lambda **_: executor)
        patch.setattr(JobRegistry, "current", None)
        patch.setattr(logging, "raiseExceptions", logging.raiseExceptions)
        patch.setattr(sys, "path", sys.path.copy())
        patch.setattr(sys, "argv", ["fedbench", *arguments])
        patch.setenv("HYDRA_FULL_ERROR", "0")
        patch.chdir(directory)
        try:
            with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
                main()
        except SystemExit as error:
            exit_code = error.code
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())
