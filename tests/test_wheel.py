import shutil
import sys
from pathlib import Path

from tests.helpers import run_command

ROOT = Path(__file__).parents[1]


def test_installed_wheel_is_complete_and_runs_a_plugin_from_any_directory(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__"))
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site)
    installation = run_command(
        sys.executable, "-m", "pip", "install", *options, source, directory=tmp_path
    )  # builds the wheel
    assert installation.returncode == 0, installation.stderr
    for directory, installed in (("fedbench", "fedbench"), ("conf", "fedbench/conf")):
        expected = [path.relative_to(source / directory) for path in (source / directory).rglob("*.*")]
        missing = [path for path in expected if not (site / installed / path).exists()]
        assert missing == [], "List every package and data file under [tool.setuptools] in pyproject.toml"

    (guide,) = (text for page in ROOT.glob("docs/**/*.md") if "my/guess.py" in (text := page.read_text()))
    (tmp_path / "my/attack").mkdir(parents=True)
    (tmp_path / "my/guess.py").write_text(guide.split("```python\n")[1].split("```")[0])
    (tmp_path / "my/attack/guess.yaml").write_text(guide.split("```yaml\n")[1].split("```")[0])
    command = (site / "bin/fedbench", "--config-dir", "my", "attack=guess", "fl.rounds=1", "fl.clients=4")
    command += ("dataset.victim_rotation=0",)  # without a trait, one evaluation classifier fewer is trained
    process = run_command(*command, directory=tmp_path, PYTHONPATH=str(site), PYTHONVERBOSE="1")
    assert process.returncode == 0, process.stdout
    assert str(site / "fedbench/experiment.py") in process.stderr
    assert "Verdict: inconclusive" in process.stdout
    output_names = {path.name for path in tmp_path.glob("outputs/*/*/*")}
    assert {"result.json", "report.html", "images.npz", "config.yaml", "fedbench.log"} <= output_names
