import json
import re
from dataclasses import replace

import numpy as np
import pytest
import wandb

from fedbench.config import compose
from fedbench.errors import UserError
from fedbench.evaluation.metric import Metric
from fedbench.job import run_job
from fedbench.reporting.rendering import render_report
from fedbench.reporting.result_file import write_result


def read_strictly(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_run_directory_has_the_result_config_and_images(finished_run):
    directory, _ = finished_run
    result = read_strictly(directory / "result.json")
    assert (result["format"], result["status"], result["config"]["fl"]["lr"]) == (1, "ok", 0.02)
    assert all(list(metric) == ["value", "low", "high", "n", "control"] for metric in result["metrics"].values())
    assert all(metric["control"] is not None for metric in result["metrics"].values())
    assert "${" not in (directory / "config.yaml").read_text()
    arrays = np.load(directory / "images.npz")
    assert arrays["is_victim"].tolist() == [True] * 100 + [False] * 300
    for name, count in {"samples": 64, "control": 64, "private": 400}.items():
        assert arrays[name].shape == (count, 1, 28, 28)
        assert 0 <= arrays[name].min() < arrays[name].max() <= 1


def test_report_starts_with_the_summary_and_has_no_external_resources(finished_run):
    directory, result = finished_run
    page = (directory / "report.html").read_text().replace("&#39;", "'")
    assert re.search(r"<body>\s*<h1[^>]*>(.*)</h1>", page)[1] == result.card.sentence
    assert re.findall(r'src="([^;"]*)', page) == ["data:image/png"] * 4 + ["data:image/svg+xml"] * 5


def test_config_text_is_escaped_and_infinity_is_stored_as_null(finished_run, tmp_path):
    result = finished_run[1]
    result = replace(result, card=replace(result.card, metrics={"psnr": Metric(np.inf, control=np.nan)}))
    write_result(tmp_path, result, {})
    assert "<script>" not in render_report(result, {"data_dir": "<script>x</script>"})
    assert read_strictly(tmp_path / "result.json")["metrics"]["psnr"]["value"] is None


def test_the_seed_determines_the_result(run_mgan_ai, finished_run, tmp_path):
    first = finished_run[1].card
    again, other = (
        run_mgan_ai(tmp_path, "logger=none", f"seed={seed}", f"cache_dir={tmp_path}").card for seed in (0, 1)
    )
    assert again.metrics == first.metrics != other.metrics
    assert again.arrays["samples"].equal(first.arrays["samples"])
    assert not (tmp_path / "wandb").exists()


def test_a_failure_is_recorded_and_never_replaces_a_result(finished_run, tmp_path):
    for directory, name in ((tmp_path, "result.json"), (finished_run[0], "failure.json")):
        with pytest.raises(UserError):
            run_job(compose(["fl.clients=500"]), directory)
        failure = read_strictly(directory / name)
        assert failure["status"] == "failed"
        assert "fl.clients" in failure["error"]
        assert wandb.run is None
    assert read_strictly(finished_run[0] / "result.json")["status"] == "ok"
