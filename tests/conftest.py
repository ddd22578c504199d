import gc
import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

os.environ["HF_HUB_OFFLINE"] = "1"  # tests download nothing; the hub's client reads this when it is imported

REAL_DATA = Path(os.environ.get("FEDBENCH_DATA") or Path(__file__).parents[2] / "shared" / "data")


gc.set_threshold(100_000)  # the libraries' many long-lived objects make each collection slow


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def default_test_settings(request, monkeypatch):
    """Train the evaluation classifiers for a few steps only, unless the test is marked `trains_classifiers`."""
    if not request.node.get_closest_marker("trains_classifiers"):
        monkeypatch.setattr("fedbench.evaluation.classifiers.STEP_COUNT", 4)
    torch.set_flush_denormal(False)  # an earlier run may have enabled it, which breaks Hypothesis's floats


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests neither read nor write the user's own cache, data or W&B account."""
    base_directory = tmp_path_factory.getbasetemp()  # of this worker; its parent belongs to the whole session
    cache_directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDBENCH_DATA", raising=False)
        patch.setenv("FEDBENCH_CACHE", str(cache_directory))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not (REAL_DATA / "att_faces").is_dir():
        pytest.skip("needs the real datasets in FEDBENCH_DATA")
    return REAL_DATA


@pytest.fixture(scope="session")
def made_up_faces(tmp_path_factory):
    """A data folder with noise in the AT&T layout, and the checksum of its pixels."""
    folder = tmp_path_factory.mktemp("data")
    pixels = np.random.default_rng(0).integers(256, size=(40, 10, 112, 92), dtype=np.uint8)
    for subject, photos in enumerate(pixels, 1):
        (folder / f"att_faces/s{subject}").mkdir(parents=True)
        for number, photo in enumerate(photos, 1):
            Image.fromarray(photo).save(folder / f"att_faces/s{subject}/{number}.pgm")
    return folder, hashlib.sha256(pixels.tobytes()).hexdigest()


@pytest.fixture
def web_server(tmp_path, monkeypatch):
    """A folder, and the loopback address that serves it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = tmp_path / "served"
    served.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield served, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
