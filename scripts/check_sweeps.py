"""Measure the overhead, parallel speedup, report time and crash recovery of sweeps.

python scripts/check_sweeps.py overhead workers report kills
"""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

COMMAND = [sys.executable, "-m", "fedbench"]
KILL_COUNT = 20


def time_command(directory: Path, arguments: str) -> float:
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, *arguments.split()], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def read_summary(directory: Path) -> list[dict[str, str]]:
    with (directory / "summary.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def check_overhead(directory: Path) -> None:
    """Compare two sweep sizes, to separate the overhead per job from the startup time."""
    for logger in ("none", "wandb"):
        overheads = []
        for job_count in (2, 22):
            name = f"{logger}{job_count}"
            sweep = (
                f"-m attack=none model=mlp fl.rounds=2 logger={logger} seed=range({job_count}) hydra.sweep.dir={name}"
            )
            seconds = time_command(directory, sweep)
            overheads.append(seconds - sum(float(row["seconds"]) for row in read_summary(directory / name)))
        per_job = (overheads[1] - overheads[0]) / 20
        print(f"logger={logger}: overhead of {per_job:.2f} s per job and {overheads[0] - 2 * per_job:.1f} s per sweep")


def check_workers(directory: Path) -> None:
    for job_count in (8, 24):
        sweep = f"-m attack=none model=small_cnn fl.rounds=25 seed=range({job_count}) logger=none hardware=multi_cpu"
        serial, parallel = (
            time_command(
                directory, f"{sweep} hardware.threads=1 hardware.workers={count} hydra.sweep.dir={job_count}-{count}"
            )
            for count in (1, 2)
        )
        print(f"{job_count} jobs: 1 worker {serial:.0f} s, 2 workers {parallel:.0f} s, speedup {serial / parallel:.2f}")


def check_report(directory: Path) -> None:
    """Time the report of one real run, copied under 4 attack settings, 25 defense settings and 10 seeds."""
    time_command(
        directory, "experiment=smoke_inversion defense=noise defense.noise.sigma=0.1 logger=none hydra.run.dir=one"
    )
    result = json.loads((directory / "one/result.json").read_text(encoding="utf-8"))
    config = result["config"]
    for job in range(1000):
        config["attack"]["steps"], config["defense"]["noise"]["sigma"] = 1 + job % 4, 1 + job // 4 % 25
        config["seed"], config["origin"]["changed"] = job // 100, ["attack.steps", "defense.noise.sigma"]
        (job_directory := directory / f"many/{job}").mkdir(parents=True)
        (job_directory / "result.json").write_text(json.dumps(result), encoding="utf-8")
        (job_directory / "images.npz").hardlink_to(directory / "one/images.npz")
    print(f"the report of 1,000 jobs: {time_command(directory, 'report many'):.1f} s")


def check_kills(directory: Path) -> None:
    """Send SIGKILL at random times after the imports, and compare each finished sweep with an uninterrupted one."""
    sweep = (
        "-m experiment=smoke_inversion attack.steps=20 attack.round=5 fl.rounds=60 fl.server_optimizer=adam "
        "fl.server_lr=0.01 defense=none,dp seed=0,1 logger=none hardware=multi_cpu hardware.workers=2 "
        "hardware.threads=1 hardware.checkpoint_seconds=0"
    )
    time_command(directory, f"{sweep} hydra.sweep.dir=uninterrupted cache_dir=cache")
    expected, rng, kill_count, sweep_count = _read_metrics(directory / "uninterrupted"), random.Random(0), 0, 0
    while kill_count < KILL_COUNT:
        name, has_finished = f"interrupted{sweep_count}", False
        while not has_finished:
            command = [*COMMAND, *f"{sweep} hydra.sweep.dir={name} cache_dir=cache{sweep_count}".split()]
            with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, process_group=0) as process:
                assert process.stdout
                any(b"Training" in line for line in process.stdout)
                try:
                    has_finished = process.wait(rng.uniform(0, 5) if kill_count < KILL_COUNT else None) == 0
                    assert has_finished
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    kill_count += 1
            _verify_files(directory)
        assert _read_metrics(directory / name) == expected
        sweep_count += 1
    print(f"{kill_count} kills in {sweep_count} sweeps: no damaged file, and the metrics of an uninterrupted sweep")


def _read_metrics(directory: Path) -> list[dict[str, str]]:
    return [row | {"seconds": ""} for row in read_summary(directory)]


def _verify_files(directory: Path) -> None:
    for file in directory.rglob("[!.]*.*"):
        match file.suffix:
            case ".json":
                json.loads(file.read_bytes())
            case ".npz":
                dict(np.load(file))
            case ".pt":
                torch.load(file, weights_only=True)
            case ".html":
                assert file.read_bytes().endswith(b"</html>")


def main() -> None:
    checks = {"overhead": check_overhead, "workers": check_workers, "report": check_report, "kills": check_kills}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONUNBUFFERED": "1"}
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as directory:
            checks[name](Path(directory))


if __name__ == "__main__":
    main()
