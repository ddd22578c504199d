import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from fedbench import api
from fedbench._internal.files import lock_output_directory
from fedbench._internal.hardware import Hardware
from fedbench.errors import UserError
from fedbench.sweeps import slots
from fedbench.sweeps.overrides import force_swept_overrides
from tests.cli_helpers import run_in_process
from tests.helpers import read_summary, run_fedbench

PLUGIN_SOURCE = """
import os, pathlib, signal, sys
from fedbench.attacks.base import Attack

FAULTS = {"raise": lambda: 1 / 0, "exit": sys.exit, "kill": lambda: os.kill(os.getpid(), signal.SIGKILL)}

class FaultyAttack(Attack):
    def __init__(self, knowledge, fault):
        super().__init__(knowledge)
        self.fault = fault

    def conclude(self, model):
        if self.fault in FAULTS and not pathlib.Path("repaired").exists():
            FAULTS[self.fault]()
        return super().conclude(model)
"""
SMALL_FEDERATION = ("fl.rounds=1", "fl.clients=2", "model=mlp")
ENDLESS_SWEEP = "attack=none model=mlp fl.rounds=1000000 seed=0,1,2 logger=none"
TIMEOUT_SECONDS = 120


@contextmanager
def start_process_group(arguments, directory):
    """Every descendant inherits the output pipe, so `communicate` returns only when all of them have exited."""
    options = {"cwd": directory, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    # A test runner in the background ignores SIGINT, and its children would inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.005)


def has_worker(process, depth):
    """Whether a loky process exists `depth` generations below `process`."""
    with suppress(psutil.Error):
        generation = [psutil.Process(process.pid)]
        for _ in range(depth):
            generation = [child for parent in generation for child in parent.children()]
        return any("--process-name" in child.cmdline() for child in generation)
    return False


def test_failed_jobs_are_reported_and_only_they_are_retried(tmp_path):
    (tmp_path / "my/attack").mkdir(parents=True)
    (tmp_path / "my/faulty.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "my/attack/faulty.yaml").write_text("_target_: faulty.FaultyAttack\n_partial_: true\nfault: none\n")
    axes = ("defense=protegofed,none", "attack.fault=raise,exit,none,kill")
    arguments = ("--config-dir", "my", "-m", "attack=faulty", *axes, *SMALL_FEDERATION)

    process = run_fedbench(*arguments, "hardware=multi_cpu", "hardware.workers=2", directory=tmp_path)
    assert process.returncode == 1, process.stderr
    (directory,) = tmp_path.glob("outputs/sweeps/*")
    rows = {row["attack.fault"]: row for row in read_summary(directory) if row["defense"] == "none"}
    assert [rows[fault]["status"] for fault in ("raise", "exit", "kill", "none")] == ["failed"] * 3 + ["ok"]
    assert [row["status"] for row in read_summary(directory) if row["defense"] == "protegofed"] == ["skipped"] * 4
    assert "process died" in rows["kill"]["error"]
    assert "faulty.py" in json.loads((directory / rows["raise"]["job"] / "result.json").read_text())["traceback"]
    assert "ZeroDivisionError" in (directory / "report.html").read_text()
    for fault, row in rows.items():
        (wandb_file,) = (directory / row["job"]).glob("wandb/offline-run-*/run-*.wandb")
        assert fault == "kill" or directory.name.encode() in wandb_file.read_bytes()

    finished_result = directory / rows["none"]["job"] / "result.json"
    modification_time = finished_result.stat().st_mtime_ns
    (tmp_path / "repaired").touch()
    assert run_in_process(*arguments, "logger=none", directory=tmp_path).returncode == 0
    assert sorted(row["status"] for row in read_summary(directory)) == ["ok"] * 4 + ["skipped"] * 4
    assert finished_result.stat().st_mtime_ns == modification_time


def test_killed_sweep_resumes_to_the_same_metrics(tmp_path, caplog):
    job = ("-m", "attack=none", "model=mlp", "fl=fedadam", "fl.rounds=30", "fl.clients=4", "defense=dp", "logger=none")
    job += (f"hardware.threads={torch.get_num_threads()}",)  # so that both processes round alike
    command = ["-m", "fedbench", *job, "hardware.checkpoint_seconds=0", "hydra.sweep.dir=killed"]
    with start_process_group(command, tmp_path) as process:
        wait_until(lambda: any(tmp_path.glob("killed/*/.fedbench-checkpoints/*/rounds.*.pt")), process)
    assert run_in_process("report", "killed", directory=tmp_path).returncode == 0
    assert "was stopped" in read_summary(tmp_path / "killed")[0]["error"]

    caplog.set_level(logging.INFO, "fedbench")
    run_in_process(*job, "hydra.sweep.dir=killed", directory=tmp_path)
    assert "Restored" in caplog.text
    run_in_process(*job, "hydra.sweep.dir=uninterrupted", directory=tmp_path)
    resumed, expected = (read_summary(tmp_path / name)[0] | {"seconds": ""} for name in ("killed", "uninterrupted"))
    assert resumed == expected
    assert float(expected["epsilon"]) > 0
    assert not list(tmp_path.glob("killed/*/.fedbench-checkpoints"))


@pytest.mark.parametrize(
    ("hardware", "depth", "send_signal", "signal_number"),
    [
        ("hardware=cpu", 0, os.killpg, signal.SIGINT),  # as Ctrl-C does
        ("hardware=multi_cpu hardware.workers=2", 2, os.kill, signal.SIGTERM),  # while a job's process starts
        ("hardware=cpu hardware.processes=2", 2, os.kill, signal.SIGTERM),  # while a job's second rank starts
    ],
)
def test_stopped_sweep_writes_its_report_and_leaves_no_process(hardware, depth, send_signal, signal_number, tmp_path):
    command, directory = f"-m fedbench -m {ENDLESS_SWEEP} hydra.sweep.dir=stopped {hardware}", tmp_path / "stopped"
    with start_process_group(command.split(), tmp_path) as process:
        wait_until(lambda: any(directory.glob("*/result.json")) and (not depth or has_worker(process, depth)), process)
        send_signal(process.pid, signal_number)
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 128 + signal_number
    assert "Report: " in output
    assert "was stopped" in read_summary(directory)[0]["error"]
    assert not list(directory.glob(".job-registry-*"))


@pytest.mark.parametrize(
    ("hardware", "depth", "signal_number"),
    [
        ("hardware=multi_cpu hardware.workers=4", 1, signal.SIGTERM),  # joblib's workers, of which one gets no job
        ("hardware=multi_cpu hardware.workers=4", 1, signal.SIGKILL),
        ("hardware=multi_cpu hardware.workers=2", 2, signal.SIGKILL),  # a job's process
        ("hardware=cpu hardware.processes=2", 2, signal.SIGKILL),  # a job's second rank
    ],
)
def test_no_process_outlives_a_sweep_that_is_killed_during_startup(hardware, depth, signal_number, tmp_path):
    with start_process_group(f"-m fedbench -m {ENDLESS_SWEEP} {hardware}".split(), tmp_path) as process:
        wait_until(lambda: has_worker(process, depth), process)
        process.send_signal(signal_number)
        process.communicate(timeout=TIMEOUT_SECONDS)


def test_no_process_outlives_a_script_that_is_killed_during_its_sweep(tmp_path):
    script = f"from fedbench.api import sweep; sweep({ENDLESS_SWEEP.split()}, 'killed')"
    with start_process_group(["-c", script], tmp_path) as process:
        wait_until(lambda: has_worker(process, 2), process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                while descendant.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)


def test_sigterm_during_a_finalizer_still_stops_the_command(tmp_path):
    script = """
import signal, time, weakref
from fedbench._internal.processes import Terminated, catch_termination
catch_termination()
try:
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(60)
except Terminated:
    print("terminated")
"""
    with start_process_group(["-c", script], tmp_path) as process:
        assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == "terminated\n"


def test_run_rejects_a_locked_output_directory(tmp_path):
    with lock_output_directory(tmp_path), pytest.raises(UserError, match="Another run is writing"):
        api.run(["attack=none", "logger=none", *SMALL_FEDERATION], tmp_path)
    assert not list(tmp_path.iterdir())


def test_search_continues_after_a_failed_trial_and_finds_the_best_value(tmp_path):
    pytest.importorskip("optuna")
    search = ("experiment=tune_inversion", "attack.lr=0.0,1e-6,0.1", "attack.tv=0.001", "hydra/sweeper/sampler=random")
    small = ("attack.steps=30", "fl.clients=1", "hydra.sweeper.n_trials=8", "logger=none", "hydra.sweep.dir=search")
    process = run_in_process(*search, *small, directory=tmp_path)
    assert [row["status"] for row in read_summary(tmp_path / "search")] == ["failed", "ok", "ok"], process.stderr
    assert "attack.lr: 0.1\n" in (tmp_path / "search/optimization_results.yaml").read_text()


@pytest.mark.parametrize(
    ("choice", "setting", "is_forced"),
    [
        ("defense=none,noise", "defense.noise.sigma=1", True),
        ("defense=[clip,noise],clip", "defense.noise.sigma=1", True),
        ("defense=glob(*)", "defense.noise.sigma=1", True),
        ("defense=glob(*)", "defense.nois.sigma=1", False),
        ("defense=[clip,noise]", "defense.noise.sigma=1", False),
        ("defense=clip,dp", "defense.noise.sigma=1", False),
        ("attack=dlg,inversion", "attack.steps=1,2", True),
        ("attack=dlg,inversion", "attack.step=1", False),
        ("attack=dlg,inversion", "fl.rounds=1", False),
        ("attack=badnets,cba", "model.rank=4", True),
    ],
)
def test_only_keys_of_swept_options_are_forced(choice, setting, is_forced):
    assert force_swept_overrides([choice, setting]) == [choice, "++" * is_forced + setting]


def test_workers_share_the_visible_gpus_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    held_slots, acquire_slot = [], slots._acquire_slot.__wrapped__

    def acquire_as_new_worker(directory, slot_count):
        held_slots.append(acquire_slot(directory, slot_count))
        return held_slots[-1]

    monkeypatch.setattr(slots, "_acquire_slot", acquire_as_new_worker)
    shared = Hardware(device="gpu", jobs_per_gpu=2)
    assert slots.count_workers(shared) == 4
    assert [slots.build_worker_environment(shared, tmp_path)["CUDA_VISIBLE_DEVICES"] for _ in range(4)] == list("5353")
    paired = Hardware(device="gpu", jobs_per_gpu=1, processes=2)
    assert slots.build_worker_environment(paired, tmp_path / "other") == {"CUDA_VISIBLE_DEVICES": "5,3"}
