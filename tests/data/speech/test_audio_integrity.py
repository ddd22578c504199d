import io

import numpy as np
import pytest
import soundfile
import torch

from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.errors import UserError

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 3 * SAMPLE_RATE)
FORMATS = [(name, None) for name in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "OGG", "MP3")]
FORMATS += [("OGG", "OPUS"), ("FLAC", "PCM_24"), ("FLAC", "PCM_S8")]


def encode_noise(audio_format, subtype=None):
    soundfile.write(buffer := io.BytesIO(), NOISE, SAMPLE_RATE, subtype, format=audio_format)
    return buffer.getvalue()


def overwrite_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


@pytest.fixture
def decode_bytes(tmp_path):
    def decode(content, span=None):
        (tmp_path / "clip").write_bytes(content)
        return read_audio(Utterance("u", "s", "", tmp_path / "clip", span))

    return decode


@pytest.mark.parametrize(("audio_format", "subtype"), FORMATS)
def test_complete_file_is_read_and_truncated_file_raises(decode_bytes, audio_format, subtype):
    content = encode_noise(audio_format, subtype)
    assert len(decode_bytes(content)) == len(NOISE)
    with pytest.raises(UserError, match=r"clip is (damaged|not a readable)"):
        decode_bytes(content[: len(content) * 2 // 3])


@pytest.mark.parametrize(("audio_format", "subtype"), [("FLAC", None), ("OGG", None), ("OGG", "OPUS"), ("MP3", None)])
def test_compressed_file_with_zeroed_bytes_raises(decode_bytes, audio_format, subtype):
    content = encode_noise(audio_format, subtype)
    with pytest.raises(UserError, match=r"clip is (damaged|not a readable)"):
        decode_bytes(overwrite_bytes(content, len(content) // 2, bytes(500)))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize("offsets", [[40], [4, 40]])
@pytest.mark.parametrize("span", [None, (1, 2)])
def test_streamed_wav_is_read_to_its_end(decode_bytes, size, offsets, span):
    streamed = content = encode_noise("WAV")
    for offset in offsets:
        streamed = overwrite_bytes(streamed, offset, size.to_bytes(4, "little"))
    assert torch.equal(decode_bytes(streamed, span), decode_bytes(content, span))


@pytest.mark.parametrize(
    ("audio_format", "damage"),
    [
        ("WAV", lambda content: overwrite_bytes(content, 40, (1000).to_bytes(4, "little"))),
        ("WAV", lambda content: content * 2),
        ("FLAC", lambda content: overwrite_bytes(content, 22, (1000).to_bytes(4))),
        ("FLAC", lambda content: overwrite_bytes(content, 22, bytes(4))),
        ("OGG", lambda content: content * 2),
        ("MP3", lambda content: content * 2),
        ("MP3", lambda content: overwrite_bytes(content, content.index(b"Xing") + 8, (5).to_bytes(4))),
    ],
)
def test_header_that_understates_the_length_raises(decode_bytes, audio_format, damage):
    with pytest.raises(UserError, match=r"clip is (damaged|not a readable)"):
        decode_bytes(damage(encode_noise(audio_format)))


@pytest.mark.parametrize(
    ("audio_format", "prefix", "suffix"),
    [
        ("WAV", b"", b"LIST\4\0\0\0INFO"),
        ("WAV", b"", bytes(100)),
        ("WAV", b"", b"TAG" + b" " * 125),
        ("MP3", b"ID3\4\0\0\0\0\1\0" + bytes(128), b"TAG" + b" " * 125),
    ],
    ids=["chunk", "padding", "wav_tag", "mp3_tags"],
)
def test_metadata_is_accepted(decode_bytes, audio_format, prefix, suffix):
    assert len(decode_bytes(prefix + encode_noise(audio_format) + suffix)) == len(NOISE)
