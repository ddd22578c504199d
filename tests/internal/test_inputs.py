import os
import sys

import pytest

from fedbench._internal import user_code
from fedbench._internal.inputs import JobInputs, has_same_inputs, stamp_named_files
from fedbench._internal.provenance import Provenance
from fedbench._internal.user_code import UserCodeTracker
from fedbench.config import compose, resolve_config
from fedbench.federation.rounds import Federation
from fedbench.job import run_job
from fedbench.reporting.result_file import read_latest
from fedbench.sweeps.worker import _is_finished
from tests.helpers import TINY

FACTORY = """
import os
from pathlib import Path

from torch import nn

import layer_sizes

def build():
    with open("calls.log", "a") as log:
        log.write("called")
    width = layer_sizes.WIDTH + int(Path("extra" + "_width.txt").read_text()) + int(os.environ.get("MORE_WIDTH", 0))
    width += os.path.exists("optional.pt")
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))
"""


@pytest.fixture
def custom_config(tmp_path, monkeypatch):
    """A job whose model depends on a module, on two files and on an environment variable."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "layer_sizes", raising=False)
    monkeypatch.setattr(user_code, "_read_times", {})
    # Only the files of this test count as the user's, and not the test suite, which this process has imported too.
    monkeypatch.setattr(user_code, "_is_user_path", lambda path: path.startswith(("nets.py", str(tmp_path))))
    (tmp_path / "nets.py").write_text(FACTORY)
    (tmp_path / "layer_sizes.py").write_text("WIDTH = 4")
    (tmp_path / "extra_width.txt").write_text("1")
    overrides = f"{TINY} attack=none logger=none hardware.checkpoint_seconds=0 model=custom model.factory=nets.py:build"
    return resolve_config(compose(overrides.split()))


def is_skipped_in_sweep(config, sweep):
    return _is_finished(read_latest(sweep / "job"), config, sweep / "job", sweep)


def test_the_stamp_follows_the_files_that_a_config_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "code")
    config = {
        "dataset": {"path": "rows"},
        "model": {"factory": "nets.py:build"},
        "attack": {"_target_": "mine.attack.A"},
    }
    inputs = ["rows/result.json", "rows/deep/result.json", "rows/deep/a.csv", "nets.py", "code/mine/attack.py"]
    stamps = [stamp_named_files(config, tmp_path / "rows/out")]
    for name in [*inputs, "rows/out/result.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        stamps.append(stamp_named_files(config, tmp_path / "rows/out"))
    assert len(set(stamps)) == len(inputs) + 1
    assert stamps[-1] == stamps[-2]


@pytest.mark.parametrize("change", ["delete", "replace_with_same_size_and_time"])
def test_the_manifest_follows_the_files_that_readers_record(change, tmp_path):
    (audio := tmp_path / "a.wav").write_text("first")
    JobInputs({}, tmp_path / "out", Provenance({audio}), UserCodeTracker({})).write_manifest(tmp_path / "out")
    assert has_same_inputs(tmp_path / "out", tmp_path / "out")
    status = audio.stat()
    audio.unlink()
    while change != "delete" and not (audio.exists() and audio.stat().st_ctime_ns > status.st_ctime_ns):
        audio.write_text("other")
        os.utime(audio, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not has_same_inputs(tmp_path / "out", tmp_path / "out")


@pytest.mark.parametrize("dependency", ["layer_sizes.py", "extra_width.txt", "optional.pt", "MORE_WIDTH"])
def test_a_sweep_repeats_a_job_when_a_dependency_of_the_users_code_changes(
    dependency, custom_config, tmp_path, monkeypatch
):
    run_job(custom_config, tmp_path / "sweep/job", tmp_path / "sweep")
    (tmp_path / "calls.log").write_text("an output of the user's code")
    assert is_skipped_in_sweep(custom_config, tmp_path / "sweep")
    if dependency.isupper():
        monkeypatch.setenv(dependency, "2")
    else:
        (tmp_path / dependency).write_text("changed")
    assert not is_skipped_in_sweep(custom_config, tmp_path / "sweep")


@pytest.mark.parametrize("statement", ["os.system('true')", "from safetensors.torch import load_file"])
def test_a_sweep_repeats_a_job_whose_inputs_cannot_be_traced(statement, custom_config, tmp_path):
    (tmp_path / "nets.py").write_text(FACTORY.replace("def build():", f"def build():\n    {statement}"))
    run_job(custom_config, tmp_path / "sweep/job", tmp_path / "sweep")
    assert not is_skipped_in_sweep(custom_config, tmp_path / "sweep")


def test_a_manifest_does_not_vouch_for_a_copy_of_the_project(tmp_path, monkeypatch):
    (tmp_path / "copy").mkdir()
    (tmp_path / "rows.csv").touch()
    monkeypatch.chdir(tmp_path)
    JobInputs({"dataset": {"path": "rows.csv"}}, tmp_path, Provenance(), UserCodeTracker({})).write_manifest(tmp_path)
    assert has_same_inputs(tmp_path, tmp_path)
    monkeypatch.chdir(tmp_path / "copy")
    assert not has_same_inputs(tmp_path, tmp_path)


@pytest.mark.parametrize(("is_edited", "expected_rounds"), [(False, [0, 1, 1, 2]), (True, [0, 1, 0, 1, 2])])
def test_a_job_resumes_only_with_the_same_dependencies(
    is_edited, expected_rounds, custom_config, tmp_path, monkeypatch
):
    rounds, iter_round = [], Federation.iter_round

    def interrupt_second_call(federation):
        rounds.append(federation.round)
        if len(rounds) == 2:
            raise KeyboardInterrupt
        return iter_round(federation)

    monkeypatch.setattr(Federation, "iter_round", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        run_job(custom_config, tmp_path / "run")
    if is_edited:
        (tmp_path / "extra_width.txt").write_text("20")
    run_job(custom_config, tmp_path / "run")
    assert rounds == expected_rounds
