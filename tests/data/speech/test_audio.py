import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch

from fedbench.data.speech.audio import MAX_SECONDS, SAMPLE_RATE, read_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.errors import UserError


def generate_tone(rate, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(rate) / rate)


def write_utterance(path, samples, rate=SAMPLE_RATE, span=None, **options):
    soundfile.write(path, samples, rate, **options)
    return Utterance("u", "s", "", path, span)


def estimate_pitch(samples):
    return np.abs(np.fft.rfft(samples.numpy(), SAMPLE_RATE)).argmax()


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.wav", 8_000, {}),
        ("a.wav", 44_101, {"subtype": "FLOAT"}),
        ("a.flac", 96_000, {}),
        ("a.ogg", 22_050, {}),
        ("a.ogg", 48_000, {"subtype": "OPUS"}),
        ("a.mp3", 44_100, {}),
        ("SA1.WAV", 16_000, {"format": "NIST"}),
    ],
)
def test_any_format_and_rate_becomes_mono_at_16_khz(tmp_path, name, rate, options):
    left_only = np.stack([generate_tone(rate), np.zeros(rate)], 1)
    samples = read_audio(write_utterance(tmp_path / name, left_only, rate, **options))
    assert samples.dtype == torch.float32
    assert samples.shape == pytest.approx([SAMPLE_RATE], abs=2)
    assert estimate_pitch(samples) == 440
    assert samples.std() == pytest.approx(0.25 / math.sqrt(2), rel=0.1)


@pytest.mark.parametrize("end", [2, 2.3, math.inf])
def test_span_selects_a_segment(tmp_path, end):
    samples = read_audio(
        write_utterance(tmp_path / "a.flac", np.r_[generate_tone(8000), generate_tone(8000, 900)], 8000, (1, end))
    )
    assert (len(samples), estimate_pitch(samples)) == (SAMPLE_RATE, 900)


@pytest.mark.parametrize("span", [(2, math.inf), (0.5, 3)])
def test_span_outside_the_file_raises(tmp_path, span):
    with pytest.raises(UserError, match=r"a\.wav lasts only 1 s"):
        read_audio(write_utterance(tmp_path / "a.wav", generate_tone(8000), 8000, span))


@pytest.mark.parametrize("length", [0, 1, 800])
def test_silence_of_any_length_is_valid(tmp_path, length):
    assert read_audio(write_utterance(tmp_path / "a.wav", np.zeros(length), 8000)).tolist() == [0] * 2 * length


def test_nan_raises_and_large_amplitude_is_normalized(tmp_path):
    with pytest.raises(UserError, match=r"a\.wav is damaged"):
        read_audio(write_utterance(tmp_path / "a.wav", np.array([0, np.nan]), subtype="FLOAT"))
    assert read_audio(write_utterance(tmp_path / "b.wav", np.full((2, 2), 3e38), subtype="FLOAT")).tolist() == [1, 1]


@pytest.mark.parametrize(("name", "content"), [("a.wav", None), ("a.wav", b""), ("a.ogg", b"text"), ("a.raw", b"00")])
def test_unreadable_file_error_names_the_file(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        read_audio(Utterance("u", "s", "", tmp_path / name))


def test_duration_limit_uses_the_header_and_applies_per_segment(tmp_path, monkeypatch):
    utterance = write_utterance(tmp_path / "long.flac", np.zeros(1000 * (MAX_SECONDS + 1), np.int16), 1000)
    assert len(read_audio(Utterance("u", "s", "", utterance.path, (5, 6)))) == SAMPLE_RATE
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(UserError, match=rf"long\.flac.*limit is {MAX_SECONDS} s"):
        read_audio(utterance)


def test_unsupported_sample_rate_raises(tmp_path):
    with pytest.raises(UserError, match="declares 1 Hz"):
        read_audio(write_utterance(tmp_path / "a.wav", np.zeros(10), 1))


def test_decoding_is_thread_safe(tmp_path):
    utterances = [
        write_utterance(tmp_path / f"a.{suffix}", generate_tone(22_050), 22_050) for suffix in ("wav", "ogg", "mp3")
    ] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(read_audio, utterances), map(read_audio, utterances), strict=False))
