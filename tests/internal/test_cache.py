import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedbench._internal import cache
from fedbench._internal.cache import (
    compute_code_digest,
    compute_fingerprint,
    load_or_compute,
    read_text_entry,
    write_text_entry,
)
from fedbench._internal.checkpoints import Checkpoint
from fedbench.experiment import run_experiment
from fedbench.federation.rounds import Federation
from fedbench.federation.training_cache import train_once
from fedbench.sources.simulation import SimulationSource
from fedbench.tasks.classification import Classification
from tests.helpers import TINY, RecordingAdversary, assert_same_weights, build_test_experiment

FACTORY = """
from torch import nn
import frozen_layers

def build():
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 10))
    for index in frozen_layers.INDICES:
        model[index].weight.requires_grad_(False)
    return model
"""


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_middle(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
    path.write_bytes(content)


def empty_file(path):
    path.write_bytes(b"")


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def build_federation():
    return SimulationSource(built := build_test_experiment(TINY, "attack=none model=mlp"), built.fl).federation


def compute_tensors():
    return {"values": torch.arange(1.0, 2000), "half": torch.ones(3, dtype=torch.bfloat16), "count": torch.tensor(3)}


damages = pytest.mark.parametrize("damage", [truncate_file, zero_middle, empty_file])


@damages
def test_a_damaged_entry_is_computed_again_and_repaired(damage, tmp_path):
    load_or_compute(tmp_path, ["key"], compute_tensors)
    damage(next(tmp_path.glob("*.safetensors")))
    torch.testing.assert_close(load_or_compute(tmp_path, ["key"], compute_tensors), compute_tensors())
    torch.testing.assert_close(load_or_compute(tmp_path, ["key"], pytest.fail), compute_tensors())


@damages
def test_a_damaged_federation_is_trained_again(damage, tmp_path):
    expected = train_once(build_federation(), tmp_path)
    damage(path := next(tmp_path.glob("federations/*.pt")))
    assert Checkpoint(path).load() is None
    assert_same_weights(train_once(build_federation(), tmp_path), expected)
    assert Checkpoint(path).load()["counters"]["round"] == 3


def test_a_warm_cache_is_only_read(tmp_path, monkeypatch):
    load_or_compute(tmp_path, ["key"], compute_tensors)
    expected = train_once(build_federation(), tmp_path)
    for lock in tmp_path.rglob("*.lock"):
        lock.unlink()
    times = list_modification_times(tmp_path)
    monkeypatch.setattr(Federation, "iter_round", pytest.fail)
    torch.testing.assert_close(load_or_compute(tmp_path, ["key"], pytest.fail), compute_tensors())
    assert_same_weights(train_once(build_federation(), tmp_path), expected)
    assert list_modification_times(tmp_path) == times


def test_a_missing_entry_of_a_read_only_cache_is_computed(tmp_path, monkeypatch):
    def fail_to_lock(path):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(cache, "FileLock", fail_to_lock)
    torch.testing.assert_close(load_or_compute(tmp_path, ["key"], compute_tensors), compute_tensors())
    assert_same_weights(train_once(build_federation(), tmp_path), build_federation().train())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_federation_with_user_code_is_never_restored(tmp_path, monkeypatch):
    def measure_loss(frozen_indices):
        (tmp_path / "frozen_layers.py").write_text(f"INDICES = {frozen_indices}")
        sys.modules.pop("frozen_layers", None)
        overrides = f"attack=patch model=custom model.factory={tmp_path}/nets.py:build cache_dir={tmp_path}/cache"
        return run_experiment(build_test_experiment(TINY, overrides)).history[-1]["train_loss"]

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nets.py").write_text(FACTORY)
    assert measure_loss([]) < measure_loss([1, 3])
    assert not (tmp_path / "cache/federations").exists()


def test_a_federation_with_an_adversary_is_never_restored(tmp_path):
    train_once(build_federation(), tmp_path)
    (federation := build_federation()).adversary = RecordingAdversary()
    assert len(train_once(federation, tmp_path).adversary.observations) == 3


def test_the_code_digest_covers_nested_packages(tmp_path, monkeypatch):
    shutil.copytree(Path(cache.__file__).parents[1] / "federation", tmp_path / "federation")
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "_internal/cache.py"))
    before = compute_code_digest.__wrapped__()
    max(tmp_path.rglob("*.py"), key=lambda path: len(path.parts)).write_text("changed = True")
    assert compute_code_digest.__wrapped__() != before


def test_fingerprint_depends_on_every_value_but_not_on_memory_addresses():
    assert compute_fingerprint([Classification()]) == compute_fingerprint([Classification()])
    changed = torch.zeros(5000).index_fill(0, torch.tensor(2500), 1)
    assert compute_fingerprint([{"weight": changed}]) != compute_fingerprint([{"weight": torch.zeros(5000)}])
    assert compute_fingerprint([changed.numpy()]) != compute_fingerprint([np.zeros(5000, np.float32)])


@pytest.mark.parametrize("text", ["", "Käse\r\nand\nmore"])
def test_only_an_intact_text_entry_is_read(tmp_path, text):
    path = tmp_path / "entry"
    assert read_text_entry(path) is None
    write_text_entry(path, text)
    assert read_text_entry(path) == text
    content = path.read_bytes()
    assert read_text_entry(path.copy(tmp_path / "other_key")) is None
    for damaged in (b"", content[:-2], content[:-2] + bytes(2), content + b"\xff"):
        path.write_bytes(damaged)
        assert read_text_entry(path) is None


def test_writing_text_to_an_unwritable_cache_raises_nothing(tmp_path):
    (tmp_path / "file").touch()
    write_text_entry(tmp_path / "file/entry", "text")
    assert read_text_entry(tmp_path / "file/entry") is None
