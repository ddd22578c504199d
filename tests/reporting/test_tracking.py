from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import wandb
from PIL import Image

from fedbench.config import compose, resolve_config
from fedbench.job import run_job
from fedbench.reporting.settings import Logger
from fedbench.reporting.tracking import may_log_gallery, open_wandb_run, uses_only_public_data


def compose_values(overrides=""):
    return resolve_config(compose(overrides.split()))


def list_logged_images(directory):
    return {path.name.partition("_")[0] for path in directory.glob("wandb/offline-*/files/media/**/*.png")}


@pytest.fixture(scope="module")
def result(finished_run):
    return finished_run[1]


def test_wandb_runs_offline_without_a_login(result, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda **options: options["prompt"])
    with open_wandb_run(Logger(mode="auto"), compose_values("seed=4"), tmp_path) as track:
        track(result)
        run = wandb.run
        assert run.offline
        assert run.config["seed"] == 4
        assert run.summary["metrics"]["victim_rate"]["value"] == result.card.metrics["victim_rate"].value
        assert run.summary["accuracy"] == result.history[-1]["accuracy"]
    assert list_logged_images(tmp_path) == {"representatives", "samples", "control"}


def test_the_origin_of_the_data_decides_which_images_are_logged(result):
    def list_names(private_images, is_public, is_online):
        logger = Logger(mode="auto", private_images=private_images)
        return [
            g.name
            for g in result.card.galleries
            if may_log_gallery(g, logger, is_public=is_public, is_online=is_online)
        ]

    assert list_names(False, is_public=True, is_online=True) == ["control"]
    assert list_names(False, is_public=False, is_online=True) == []
    assert list_names(False, is_public=False, is_online=False) == []
    assert all(len(list_names(True, *flags)) == 4 for flags in product([False, True], repeat=2))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", True),
        ("dataset=att", True),
        ("dataset=att dataset.pixels_sha256=other", False),
        ("dataset=mnist", False),
        ("dataset=imagenet", False),
        ("dataset=image_folder dataset.path=own", False),
        ("attack=inversion fl=capture fl.path=own", False),
        ("attack=ggl prior=biggan attack.prior.path=own", False),
        ("attack=model_inversion model=custom model.factory=package.nets:build", False),
        ("attack._target_=package.Attack", False),
    ],
)
def test_only_verified_datasets_are_public(overrides, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    assert uses_only_public_data(compose_values(overrides)) is expected


@pytest.mark.parametrize(("private_images", "expected"), [(False, set()), (True, {"triggered"})])
def test_a_run_on_the_users_photos_logs_none_of_them(private_images, expected, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)):
        (directory := tmp_path / "photos" / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    overrides = f"attack=patch dataset=image_folder dataset.path={tmp_path / 'photos'} dataset.size=8 model=mlp"
    run_job(compose(f"{overrides} fl.clients=2 fl.rounds=1 logger.private_images={private_images}".split()), tmp_path)
    assert list(tmp_path.glob("wandb/offline-*/*.wandb"))
    assert list_logged_images(tmp_path) == expected


def test_speaker_ids_and_the_command_line_stay_out_of_wandb(result, tmp_path, monkeypatch):
    overrides = "attack=speaker_audit dataset=speech_files fl=deployed fl.non_members=[rosalind,b,c,d,e]"
    monkeypatch.setattr("sys.argv", ["fedbench", *overrides.split()])
    with open_wandb_run(
        Logger(mode="auto"), compose_values(overrides), tmp_path, "deployed-rosalind-b-0123456789"
    ) as track:
        track(replace(result, card=replace(result.card, sentence="rosalind is a member.")))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path.name for path in files if b"rosalind" in path.read_bytes()] == []


@pytest.mark.parametrize("mode", ["auto", "offline", "online"])
def test_wandb_mode_disabled_writes_no_run(mode, result, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with open_wandb_run(Logger(mode=mode), {}, tmp_path) as track:
        track(result)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("stored_mode", "run_count"), [("disabled", 0), ("offline", 1), ("dryrun", 1)])
def test_the_mode_that_the_wandb_command_stored_applies(stored_mode, run_count, tmp_path, monkeypatch, request):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(wandb, "login", lambda **options: pytest.fail("tried to go online"))
    wandb.teardown()  # W&B reads its directories once per setup
    request.addfinalizer(wandb.teardown)
    (tmp_path / "settings").write_text(f"[default]\nmode = {stored_mode}\n")
    with open_wandb_run(Logger(mode="auto"), {}, tmp_path):
        pass
    assert len(list(tmp_path.glob("wandb/offline-*"))) == run_count


def test_wandb_goes_offline_when_the_service_fails(tmp_path, monkeypatch):
    start = wandb.init

    def start_offline_only(*arguments, settings, **options):
        if settings.mode == "online":
            raise wandb.errors.CommError("no answer")
        return start(*arguments, settings=settings, **options)

    monkeypatch.setattr(wandb, "login", lambda **options: True)
    monkeypatch.setattr(wandb, "init", start_offline_only)
    with open_wandb_run(Logger(mode="online"), {}, tmp_path):
        assert wandb.run.offline
