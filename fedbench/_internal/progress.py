"""Progress bars on a terminal, and periodic log lines everywhere else."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm

LOG_INTERVAL_SECONDS = 20.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Loop:
    label: str
    total: int | None
    has_bar: bool
    completed: int = 0

    def __str__(self) -> str:
        return f"{self.label} {self.completed}" + ("" if self.total is None else f"/{self.total}")


_active_loops: list[_Loop] = []  # outermost first


def track_progress[T](items: Iterable[T], label: str) -> Iterator[T]:
    """Iterate over `items`, showing the count under `label` in a bar or in the lines of `log_progress`."""
    bar = tqdm(items, desc=label, leave=False, disable=bool(os.environ.get("TQDM_DISABLE")) or None)
    _active_loops.append(loop := _Loop(label, len(items) if isinstance(items, Sized) else None, not bar.disable))
    try:
        for item in bar:
            yield item
            loop.completed += 1
    finally:
        _active_loops.remove(loop)


@contextmanager
def log_progress(job_name: str) -> Iterator[None]:
    """Log the elapsed time and the active loops every `LOG_INTERVAL_SECONDS`, unless a bar shows them."""
    start_time, stop_event = time.monotonic(), threading.Event()

    def log_periodically() -> None:
        while not stop_event.wait(LOG_INTERVAL_SECONDS):
            loops = list(_active_loops)
            if not any(loop.has_bar for loop in loops):
                counts = f": {', '.join(map(str, loops))}" if loops else ""
                log.info("%s has run for %.0f s%s", job_name, time.monotonic() - start_time, counts)

    thread = threading.Thread(target=log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
