"""Startup, signal handling and termination of fedbench's processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from functools import partial
from typing import Any

POLL_SECONDS = 0.1
ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
PARENT_PID_VARIABLE = "FEDBENCH_PARENT_PID"  # set by `api.sweep` for the command that it starts


def tune_garbage_collector() -> None:
    """Collect less often: importing torch and Lightning creates many long-lived objects, which each pass scans."""
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)


def exit_with_parent(parent_pid: int | None = None) -> None:
    """Exit when the parent process does, or now if it already has, so that no orphan holds a job or a GPU.

    `parent_pid` defaults to the one that multiprocessing recorded in the parent. `os.getppid()` cannot supply it: if
    the parent died while this process was starting, it names the process that adopted this one.
    """
    if parent_pid is None and (parent := multiprocessing.parent_process()):
        parent_pid = parent.pid
    if parent_pid is None or os.name != "posix":  # Windows does not reparent orphans
        return

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    if os.getppid() != parent_pid:
        os._exit(1)
    threading.Thread(target=watch_parent, daemon=True).start()


def run_in_child(pickled_function: bytes) -> None:
    """Call `pickled_function` as a process target, watching the parent during the imports that unpickling triggers."""
    exit_with_parent()
    pickle.loads(pickled_function)()


def tie_joblib_workers_to_parent() -> None:
    """Make every joblib worker exit with this process, including one that never receives a job.

    Hydra's launcher selects the backend by name and cannot pass it an initializer.
    """
    from joblib import register_parallel_backend
    from joblib.parallel import LokyBackend

    register_parallel_backend("loky", partial(LokyBackend, initializer=exit_with_parent))


def terminate_children() -> None:
    """Terminate all child processes. At exit, Python would wait for one that its pool had not yet registered."""
    for child in multiprocessing.active_children():
        child.terminate()


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. It subclasses `KeyboardInterrupt`, on which Hydra's launchers stop their workers."""


def catch_termination() -> None:
    """Make SIGTERM raise `Terminated`, so that a sweep writes its report before it exits, as after Ctrl-C."""
    is_raised, default_hook = False, sys.unraisablehook

    def raise_once(*_: object) -> None:
        """`timeout` signals twice: the command, then its group. SIG_IGN would be inherited by new processes."""
        nonlocal is_raised
        if not is_raised:
            is_raised = True
            raise Terminated

    def resend_signal() -> None:
        nonlocal is_raised
        is_raised = False
        os.kill(os.getpid(), signal.SIGTERM)

    def retry_if_discarded(unraisable: Any) -> None:
        """Python discards an exception raised in a finalizer or a weakref callback, and every import runs one."""
        if unraisable.exc_type is Terminated:
            threading.Timer(POLL_SECONDS, resend_signal).start()
        else:
            default_hook(unraisable)

    sys.unraisablehook = retry_if_discarded
    signal.signal(signal.SIGTERM, raise_once)
