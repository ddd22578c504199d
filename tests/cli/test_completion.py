import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fedbench.cli.completion import list_completions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("att", ["attack.", "attack="]),
        ("attack=inver", ["attack=inversion", "attack=inverting_gradients"]),
        ("defense=[clip,noise],so", ["defense=[clip,noise],soteria"]),
        ("-m defense=none,noise,[clip,noise] defense.", ["defense.clip.", "defense.noise."]),
        ("-m attack=ggl,inversion attack.cma.s", ["attack.cma.sigma="]),
        ("fl=capture fl.", ["fl.path=", "fl.truth="]),
        ("fl=capture fl.path=", []),
        ("attack=nothing fl.round=3 see", ["seed="]),
        ("hydra.s", ["hydra.sweep."]),
        ("--cfg j", ["job "]),
        ("--config-dir ", []),
        ("report ", []),
    ],
)
def test_completions_depend_on_the_preceding_words(line, expected):
    *preceding, word = line.split(" ")
    assert list_completions(preceding, word) == expected


def test_tab_key_completes_in_bash(config_directory, tmp_path):
    completed_lines = {
        "attack=speak\t": "attack=speaker_audit",
        "-m defense=none,sot\t defense.so\t": "-m defense=none,soteria defense.soteria.",
        "'defense=[clip,noi\t]": "defense=[clip,noise]",
        "--config-d\tm\t attack=mi\t attack.z\t": "--config-dir my/ attack=mine attack.zoom=",
        "fl.path=my/attack/b\t": "fl.path=my/attack/bare.yaml",
        "dataset=cif seed=1" + "\x02" * 7 + "\t": "dataset=cifar10 seed=1",  # with the cursor moved back
    }
    # Ctrl-A goes to the start of the completed line, which is then echoed instead of run.
    keys = 'eval "$(fedbench -sc install=bash)"\n' + "".join(f"fedbench {line}\x01echo \n" for line in completed_lines)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "--norc", "-i"],
        input=keys,
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "HISTFILE": os.devnull, "INPUTRC": os.devnull, "TERM": "dumb"},
        capture_output=True,
        text=True,
        start_new_session=True,  # or an interactive shell would take over the terminal
    )
    assert re.findall("fedbench (.*)", process.stdout) == list(completed_lines.values()), process.stderr
