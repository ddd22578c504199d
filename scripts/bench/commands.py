"""Whole runs, from the command line and from Python. Each starts on an empty cache, and uses all cores."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from markdown_table import format_markdown_table

from fedbench.config import compose
from fedbench.job import run_job
from fedbench.sweeps.leakage import get_headline

RUNS = [
    "experiment=speed_many_clients",
    "experiment=smoke_dp",
    "experiment=smoke_mgan_ai",
    "attack=mgan_ai",
    "experiment=smoke_ggl",
    "attack=inversion dataset=celeba fl.clients=1 dataset.size=64 dataset.public_samples=500",
    "attack=inversion dataset=celeba fl.clients=1 dataset.size=224 dataset.public_samples=100 attack.steps=20",
    "experiment=smoke_speaker_audit",
    "attack=none dataset=librispeech fl.rounds=1",
    "experiment=smoke_poison_filter",
]


def time_commands(device: str) -> Iterator[str]:
    lines = [["`--help`", f"{_time_command(['--help']):.1f}", "", ""]]
    for run in RUNS:
        overrides = [*run.split(), f"hardware={'cpu' if device == 'cpu' else 'gpu'}"]
        with TemporaryDirectory() as name:
            shell = _time_command([*overrides, f"cache_dir={name}/first", f"hydra.run.dir={name}/shell"])
            torch.set_num_threads(os.process_cpu_count() or 1)
            started = time.perf_counter()
            run_job(compose([*overrides, f"cache_dir={name}/second"]), Path(name, "python"))
            python = time.perf_counter() - started
            metrics = json.loads(Path(name, "shell/result.json").read_bytes())["metrics"]
        figure = get_headline({"metrics": metrics}) or next(iter(metrics))
        lines.append([f"`{run}`", f"{shell:.1f}", f"{python:.1f}", f"`{figure}` {metrics[figure]['value']:.2f}"])
    yield format_markdown_table(["`fedbench ...`", "Command, s", "Python, s", "Result"], lines)


def _time_command(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fedbench", *arguments], check=True, capture_output=True)
    return time.perf_counter() - started
