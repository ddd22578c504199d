import errno
import json
import os
from pathlib import Path

import pytest

from fedbench._internal.checkpoints import Checkpoint
from fedbench._internal.identity import compute_job_id
from fedbench.attacks.inversion.attack import InversionAttack
from fedbench.config import compose, resolve_config
from fedbench.errors import UserError
from fedbench.federation.rounds import Federation
from fedbench.federation.settings import TrainingConfig
from fedbench.job import run_job
from tests.helpers import TINY, TINY_GAN, assert_same_weights, build_toy_federation


def config(overrides):
    return compose(f"logger=none hardware.checkpoint_seconds=0 {overrides}".split())


@pytest.mark.parametrize(
    ("overrides", "owner", "step"),
    [
        (f"{TINY} {TINY_GAN} attack=mgan_ai attack.rounds=3 attack.rounds_per_fit=1", Federation, "iter_round"),
        ("experiment=smoke_inversion attack.steps=5 defense=noise", InversionAttack, "_invert"),
    ],
)
def test_an_interrupted_job_repeats_no_step_and_ends_the_same(overrides, owner, step, tmp_path, monkeypatch):
    whole, calls, original = run_job(config(overrides), tmp_path / "whole"), [], getattr(owner, step)

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, step, interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run_job(config(overrides), tmp_path / "broken")
    resumed = run_job(config(overrides), tmp_path / "broken")
    assert len(calls) == 4
    assert resumed.card.metrics == whole.card.metrics
    assert resumed.card.arrays["samples"].equal(whole.card.arrays["samples"])


def test_a_checkpoint_of_format_1_goes_on():
    def federation():
        return build_toy_federation(rounds=3, server_optimizer="adam", server_lr=0.01)

    stored = Checkpoint(Path(__file__).parent / "fixtures/checkpoint_format_1.pt", seconds=1e9)
    assert stored.load()["counters"]["round"] == 1
    assert_same_weights(federation().train(checkpoint=stored), federation().train(), atol=1e-4)


def test_a_full_disk_is_named_and_leaves_the_earlier_result(tmp_path, monkeypatch):
    run_job(config(f"{TINY} attack=none"), tmp_path)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="The disk is full"):
        run_job(config(f"{TINY} attack=none seed=1"), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == earlier
    assert json.loads(earlier[tmp_path / "result.json"])["status"] == "ok"


def test_a_job_is_what_it_computes_and_not_where():
    def identity(overrides):
        return compute_job_id(resolve_config(compose(overrides.split())))

    assert identity("") == identity("hardware=multi_cpu logger=none cache_dir=elsewhere seed=0")
    assert len({identity(text) for text in ("", "seed=1", "defense=[clip,noise]", "defense=[noise,clip]")}) == 4


def test_a_job_id_is_independent_of_module_paths_and_of_keys_at_their_default(monkeypatch):
    values = resolve_config(compose([]))
    monkeypatch.setattr("fedbench.errors.TrainingConfig", TrainingConfig, raising=False)
    moved = values["fl"] | {"_target_": "fedbench.errors.TrainingConfig"}
    assert moved.pop("momentum") == 0
    assert compute_job_id(values | {"fl": moved}) == compute_job_id(values)
    assert compute_job_id(values | {"fl": moved | {"momentum": 0.5}}) != compute_job_id(values)
