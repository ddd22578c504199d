import logging
import queue
from logging.handlers import QueueHandler

from fedbench._internal import progress as progress_module
from fedbench._internal.progress import log_progress, track_progress


def test_progress_is_logged_without_a_terminal_in_and_between_loops(monkeypatch, caplog):
    def wait_for_message(suffix):
        while not (message := records.get(timeout=60).getMessage()).endswith(suffix):
            pass
        return message

    records = queue.Queue()
    caplog.set_level(logging.INFO, progress_module.log.name)
    monkeypatch.setattr(progress_module.log, "handlers", [QueueHandler(records)])
    monkeypatch.setattr(progress_module, "LOG_INTERVAL_SECONDS", 0.01)
    with log_progress("The job"):
        for update in track_progress(range(2), "updates"):
            for step in track_progress(range(3), "steps"):
                assert wait_for_message(f"updates {update}/2, steps {step}/3").startswith("The job has run for ")
        assert wait_for_message(" s").startswith("The job has run for ")
