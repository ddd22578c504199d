import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from fedbench._internal.overrides import quote_override
from fedbench.config import compose
from tests.cli_helpers import run_in_process
from tests.helpers import run_fedbench

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("fl.round=3", "Did you mean rounds?"),
        ("attack=mganai", "Choose from: "),
        ("defense=[nothing]", "defense=nothing does not exist"),
        ("fl.rounds=many", "fl.rounds=many: it should be a valid integer"),
        ("fl.lr=${nothing}", "'nothing' not found"),
        ("fl=3", "must be a string"),
        ("data_dir=nowhere", "does not exist"),
        ("help", "not of the form NAME=VALUE"),
        ("seed=0,1", "Add -m"),
        ("data_dir=données (old)", "données (old) (FEDBENCH_DATA"),
        ("--config-dir=nowhere", "nowhere does not exist"),
    ],
)
def test_invalid_argument_prints_one_line(argument, message, tmp_path):
    process = run_in_process(argument, directory=tmp_path)
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(("argument", "exit_code"), [("--help", 0), ("fl.rounds=many", 2)])
def test_help_and_validation_import_no_heavy_library(argument, exit_code, tmp_path):
    process = run_fedbench(argument, directory=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert process.returncode == exit_code
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "numpy", "wandb", "matplotlib"}


def test_help_describes_every_option(config_directory, tmp_path):
    _, *sections = run_in_process("--help", "--config-dir", "my", directory=tmp_path).stdout.split("\n\n")[1:]
    listed = {
        heading + name: text.strip()
        for heading, *lines in map(str.splitlines, sections)
        for name, _, text in (line.strip().partition(" ") for line in lines)
    }
    assert (listed.pop("attack=mine"), listed.pop("attack=bare")) == ("Costs $5 a ${step}.", "")
    shipped = {f"{path.parent.name}={path.stem}": path.read_text() for path in ROOT.glob("conf/*/*.yaml")}
    assert listed.keys() == shipped.keys()
    for option, text in listed.items():
        assert text.endswith((".", "?")), f"The first line of {option} must be a complete description"
        assert f"# {text}" in shipped[option].splitlines()[:2]


def test_version_flag_prints_the_package_version(tmp_path):
    assert run_in_process("--version", directory=tmp_path).stdout == f"fedbench {version('fedbench')}\n"


def test_flags_may_be_interleaved_with_overrides(tmp_path):
    process = run_in_process("seed=7", "--cfg", "job", "fl.rounds=11", "--resolve", directory=tmp_path)
    assert {"seed: 7", "  rounds: 11"} <= set(process.stdout.splitlines()), process.stderr


@pytest.mark.parametrize("path", ["~/photos", "données/写真", "Ann's files (old)", "copy(2)", "a&b #1", "a=b"])
def test_paths_are_quoted_automatically(path):
    assert compose(["fl=capture", f"fl.path={path}"]).fl.path == path


@pytest.mark.parametrize(
    ("override", "expected"), [("a=é,null,1", "a='é',null,1"), ("a=range(1,3)", "a=range(1,3)"), ("a=[b,", "a=[b,")]
)
def test_quoting_preserves_sweeps_and_lists(override, expected):
    assert quote_override(override) == expected


def test_shadowed_option_logs_a_warning(config_directory, caplog, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    directory = config_directory.rename(config_directory.with_name("Ann's [own], too"))
    assert compose(["attack=mine"], directory).attack.zoom == 1
    (warning,) = caplog.messages
    assert "none.yaml is ignored" in warning
