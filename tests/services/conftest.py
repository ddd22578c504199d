import numpy as np
import pytest
import soundfile
import torch

from fedbench.data.speech.corpus import Utterance
from fedbench.services.recognisers import open_recogniser


@pytest.fixture
def open_spec(tmp_path):
    return lambda spec, **options: open_recogniser(str(spec), torch.device("cpu"), tmp_path / "cache", **options)


@pytest.fixture
def write_noise(tmp_path):
    """Return a function that writes a write_noise recording, seeded by its length."""

    def write_recording(name, seconds, level=0.1, rate=16_000):
        length = int(seconds * rate)
        soundfile.write(tmp_path / f"{name}.wav", np.random.default_rng(length).normal(0, level, length), rate)
        return Utterance(name, "speaker", "the true text", tmp_path / f"{name}.wav")

    return write_recording
