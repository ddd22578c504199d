"""Runs the code cells of the example notebook, unchanged and in this process."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

NOTEBOOK = Path(__file__).parents[1] / "examples/quickstart.ipynb"


def read_code_cells():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def test_notebook_is_stored_without_outputs():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in read_code_cells())


def test_notebook_shows_a_leak_that_noise_reduces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {}
    for cell in read_code_cells():
        exec("".join(cell["source"]), namespace)
    plt.close(namespace["figure"])

    undefended, defended = namespace["undefended"].card, namespace["defended"].card
    assert undefended.verdict == "leaks"
    assert undefended.metrics["psnr"].value > defended.metrics["psnr"].value + 10
    assert [len(axis.images) for axis in namespace["figure"].axes] == [1] * 15
