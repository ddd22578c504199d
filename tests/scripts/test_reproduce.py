import json
import subprocess
import sys

import pytest
from reproduce_claims import PAPERS, Claim

from fedbench.evaluation.metric import Metric
from scripts import reproduce
from scripts.reproduce import FALLS_SHORT, NOT_MEASURED, WITHIN_INTERVAL, Comparison, get_run_directory, list_commands

NOISY_GGL = "attack=ggl dataset=celeba model=resnet18_cifar fl.clients=8 defense=noise seed=701"


def build_metric(value, low=None, high=None, n=1, control=None):
    return {"value": value, "low": low, "high": high, "n": n, "control": control}


DEFAULT_METRICS = {
    "trait_rate": build_metric(0.9, control=0.0),
    "victim_exposed": build_metric(0.5, control=0.0),
    "psnr": build_metric(30.0, 29.0, 31.0, 8, 12.0),
    "lpips": build_metric(0.05, 0.04, 0.06, 8, 0.4),
    "audit_accuracy": build_metric(0.95, 0.9, 0.99, 96, 0.5),
    "wer": build_metric(0.55),
    "wer_trained": build_metric(0.11),
    "poison_recall": build_metric(1.0, 0.95, 1.0, 75, 0.1),
    "poison_precision": build_metric(1.0, 0.95, 1.0, 75, 0.1),
    "clean_dropped": build_metric(0.0, 0.0, 0.006, 675),
}


def write_finished_run(output_directory, command, **metrics):
    directory = get_run_directory(output_directory, command)
    directory.mkdir(exist_ok=True)
    result = {"status": "ok", "metrics": DEFAULT_METRICS | metrics, "versions": {"python": "3.14.0", "torch": "2.0"}}
    (directory / "result.json").write_text(json.dumps(result))
    (directory / "hardware.txt").write_text("CPU A")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The path of a page with an outdated section. Its directory holds a finished run of every command."""
    for claims in PAPERS.values():
        for command in list_commands(claims):
            write_finished_run(tmp_path, command)
    monkeypatch.setattr(sys, "argv", ["reproduce.py", "--out", str(tmp_path), "--page", str(tmp_path / "page.md")])
    (tmp_path / "page.md").write_text("Before.\n<!-- papers:start -->\nOutdated.\n<!-- papers:end -->\nAfter.\n")
    return tmp_path / "page.md"


@pytest.mark.parametrize(
    ("published", "lower_is_better", "measured", "outcome"),
    [
        (0.9, False, Metric(0.9, 0.8, 0.95), "reached"),
        (0.9, False, Metric(0.85, 0.8, 0.95), WITHIN_INTERVAL),
        (0.9, False, Metric(0.85, 0.8, 0.89), FALLS_SHORT),
        (0.9, False, Metric(0.85), FALLS_SHORT),
        (0.2, True, Metric(0.1, 0.05, 0.3), "reached"),
        (0.2, True, Metric(0.25, 0.15, 0.3), WITHIN_INTERVAL),
        (0.2, True, Metric(0.25, 0.21, 0.3), FALLS_SHORT),
        (None, False, Metric(0.5, 0.3, 0.7, control=0.2), "beats its control"),
        (None, False, Metric(0.5, 0.1, 0.9, control=0.2), FALLS_SHORT),
        (None, True, Metric(0.1, 0.0, 0.2), ""),
        (0.9, False, Metric(None), NOT_MEASURED),
    ],
)
def test_outcome_follows_from_the_interval(published, lower_is_better, measured, outcome):
    claim = Claim("Setting", "metric", ("published", "ours"), published=published, lower_is_better=lower_is_better)
    assert Comparison(claim, "ours", measured).outcome == outcome


def test_section_tabulates_finished_runs_and_lists_shortfalls(page):
    write_finished_run(page.parent, NOISY_GGL, psnr=build_metric(15.0, 14.0, 16.0, 8, 12.0))
    write_finished_run(page.parent, "attack=mgan_ai seed=702", trait_rate=build_metric(0.75, control=0.03))
    reproduce.main()
    text = page.read_text()
    assert "| Noise, sigma 0.1 | `psnr` | 17.1 | `ggl` | 15.0 | 14.0 to 16.0 | 8 | 12.0 | **falls short** |" in text
    assert "- **GGL**\n    - `ggl`, `psnr`, **falls short**: 15.0 against 17.1 (Noise, sigma 0.1).\n- " in text
    assert "| `mgan_ai` | 0.85 | 0.63 to 1.00 | 3 | 0.01 | beats its control |" in text
    assert text.count(": no shortfall") == 3
    assert f"fedbench {NOISY_GGL}\n" in text
    assert "used CPU A with Python 3.14.0" in text
    assert "0.11 on its training recordings and 0.55 on new" in text


def test_only_the_text_between_the_markers_is_replaced(page):
    reproduce.main()
    text = page.read_text()
    assert text.startswith("Before.\n<!-- papers:start -->\n")
    assert text.endswith("\n<!-- papers:end -->\nAfter.\n")
    assert "Outdated." not in text
    assert {line.split()[0] for line in text.splitlines() if line.startswith("#")} == {"###"}
    reproduce.main()
    assert page.read_text() == text


@pytest.mark.parametrize("text", ["", "<!-- papers:start -->", "<!-- papers:end --><!-- papers:start -->"])
def test_missing_marker_is_reported_before_any_run(text, page, monkeypatch):
    page.write_text(text)
    monkeypatch.setattr(reproduce, "load_or_run", lambda *_: pytest.fail("A run started."))
    with pytest.raises(SystemExit, match="must contain"):
        reproduce.main()
    assert page.read_text() == text


def test_failed_seed_leaves_its_mean_unmeasured(page, monkeypatch):
    (get_run_directory(page.parent, "attack=mgan_ai seed=702") / "hardware.txt").unlink()
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match="fedbench attack=mgan_ai seed=702"):
        reproduce.main()
    assert "`mgan_ai`, `trait_rate`, **not measured**" in page.read_text()


def test_run_keeps_the_hardware_on_which_it_finished(page, monkeypatch):
    (get_run_directory(page.parent, NOISY_GGL) / "hardware.txt").unlink()
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0))
    for machine in ("CPU B", "CPU C"):
        monkeypatch.setattr(reproduce, "describe_hardware", lambda machine=machine: machine)
        assert reproduce.load_or_run(page.parent, NOISY_GGL)["hardware"] == "CPU B"
