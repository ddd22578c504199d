"""Files that release 0.1.0 wrote, in tests/fixtures/release_0_1_0, still open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from fedbench import compose, run_job
from fedbench.attacks.inversion.attack import InversionAttack
from fedbench.federation.rounds import Federation
from tests.helpers import read_summary, run_fedbench

FIXTURES = Path(__file__).parent / "fixtures" / "release_0_1_0"
SWEEP = "-m attack=inversion attack.steps=5 model=mlp model.hidden=[2] fl.clients=3 dataset.public_samples=60"


def build_captured_model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 8), torch.nn.ReLU(), torch.nn.Linear(8, 10))


def copy_fixture(name, tmp_path):
    """Unpack a fixture. Archives keep hidden files and modification times, which Git does not."""
    shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", tmp_path)
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "owner", "step"),
    [
        *((name, Federation, "iter_round") for name in ("training", "dp", "model_inversion")),
        ("inversion", InversionAttack, "_invert"),
    ],
)
def test_an_interrupted_run_resumes_at_its_last_step(name, owner, step, tmp_path, monkeypatch):
    directory = copy_fixture(name, tmp_path)
    config = compose((directory / "overrides.txt").read_text().split())
    expected = run_job(config, tmp_path / "uninterrupted")
    calls, original = [], getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda *arguments: calls.append(arguments) or original(*arguments))
    resumed = run_job(config, directory)
    assert len(calls) == 1
    if name == "dp":  # whose first two rounds drew the release's noise
        assert resumed.guarantees == expected.guarantees
    else:
        assert [point["train_loss"] for point in resumed.history] == pytest.approx(
            [point["train_loss"] for point in expected.history], rel=1e-4
        )
        assert resumed.card.metrics.keys() == expected.card.metrics.keys()


def test_a_sweep_is_reported_and_none_of_its_jobs_runs_again(tmp_path):
    directory = copy_fixture("sweep", tmp_path)
    results = {path: path.read_bytes() for path in directory.glob("*/result.json")}
    expected_rows = read_summary(directory)
    rerun = [*SWEEP.split(), "defense=none,noise", "logger=none", "hydra.sweep.dir=sweep"]
    for arguments in (["report", "sweep"], rerun):
        process = run_fedbench(*arguments, directory=tmp_path)
        assert "Jobs: 2 ok" in process.stdout, process.stderr
    assert {path: path.read_bytes() for path in directory.glob("*/result.json")} == results
    assert [row | {"leakage": ""} for row in read_summary(directory)] == [
        row | {"leakage": ""} for row in expected_rows
    ]
    assert not list(directory.rglob("*-1.*")) and not list(directory.rglob("*.edited.*"))


def test_a_stored_config_runs_to_the_same_result(tmp_path):
    (stored,) = copy_fixture("sweep", tmp_path).glob("inversion-seed0-*")
    config = OmegaConf.merge(OmegaConf.load(stored / "config.yaml"), {"cache_dir": str(tmp_path / "cache")})
    expected = json.loads((stored / "result.json").read_text())["metrics"]["psnr"]
    assert run_job(config, tmp_path / "run").card.metrics["psnr"].value == pytest.approx(expected["value"], abs=0.1)


def test_a_capture_is_audited(tmp_path):
    capture, truth = (copy_fixture(name, tmp_path) for name in ("capture", "capture_truth"))
    overrides = f"attack=inversion attack.steps=10 fl=capture fl.path={capture} fl.truth={truth} logger=none"
    overrides += " model=custom model.factory=tests.test_released_files:build_captured_model"
    card = run_job(compose(overrides.split()), tmp_path / "run").card
    assert card.metrics["psnr"].value == pytest.approx(5.8, abs=0.1)  # as in the release; the image is random noise
    assert "a capture is a single update" in card.sentence
