import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import read_summary

pytestmark = pytest.mark.skipif(not shutil.which("sbatch"), reason="needs Slurm")

FEDBENCH = (sys.executable, "-m", "fedbench")
SRUN = ("srun", "-n", "2")
JOB = ("attack=none", "model=mlp", "fl.clients=3", "logger=none")


def run_with_slurm(command, directory):
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["--map-root-user"] * bool(os.geteuid())
    return subprocess.run(
        [*isolated, "bash", Path(__file__).with_name("slurm.sh"), *command],
        cwd=directory,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_slurm_runs_a_sweep_whose_federations_span_two_tasks(tmp_path):
    sweep = "-m attack=none fl.rounds=2 fl.clients=3,5000 hardware=slurm hardware.processes=2 logger=none"
    process = run_with_slurm([*FEDBENCH, *sweep.split()], tmp_path)
    assert process.returncode == 1, process.stdout + process.stderr
    (directory,) = tmp_path.glob("outputs/sweeps/*")
    assert [(row["fl.clients"], row["status"]) for row in read_summary(directory)] == [("3", "ok"), ("5000", "failed")]
    assert len(list(directory.glob(".submitit/*/*_1_result.pkl"))) == 2


def test_two_srun_tasks_share_one_run(tmp_path):
    process = run_with_slurm([*SRUN, *FEDBENCH, *JOB, "fl.rounds=2", "hardware.processes=2"], tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    (result,) = tmp_path.glob("outputs/*/*/result.json")
    assert json.loads(result.read_text())["status"] == "ok"


def test_two_srun_tasks_share_each_job_of_a_sweep(tmp_path):
    sweep = ("-m", "seed=0,1,2", "fl.rounds=2", "hardware.processes=2", "hydra.sweep.dir=sweep")
    process = run_with_slurm([*SRUN, *FEDBENCH, *JOB, *sweep], tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert [row["status"] for row in read_summary(tmp_path / "sweep")] == ["ok"] * 3
    assert process.stdout.count("Report: ") == 1


def test_two_independent_srun_tasks_cannot_share_an_output_directory(tmp_path):
    command = [*SRUN, "--kill-on-bad-exit", *FEDBENCH, *JOB, "fl.rounds=1000000", "hydra.run.dir=run"]
    process = run_with_slurm(command, tmp_path)
    assert process.returncode != 0
    assert process.stderr.count("Another run is writing to") == 1, process.stdout + process.stderr
