"""Checking an audio file's header against its content. Where they differ, libsndfile silently decodes too little."""

import hashlib
import io
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np
import soundfile

from fedbench.errors import UserError

UNKNOWN_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe declare at least this size, or 0
UNKNOWN_FRAME_COUNT = 2**62  # libsndfile reports at least this for a stream without a length
MAX_PADDING_BYTES = 4096
TRAILING_TAGS = (b"TAG", b"ID3", b"APETAGEX", b"LYRICSBEGIN")
MP3_BITRATES = {  # kbit/s of Layer III, by whether the frame is MPEG-1
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
MP3_OVERHEAD_FRAMES = 5  # the Xing frame, the encoder's delay and its padding, which decoders drop
OGG_FIRST_PAGE, OGG_LAST_PAGE = 2, 4  # flags


@contextmanager
def open_audio(path: Path) -> Iterator[tuple[soundfile.SoundFile, int]]:
    """Yield the open file at `path` and its frame count. Raise `UserError` if header and content disagree."""
    with soundfile.SoundFile(path) as file, path.open("rb") as raw:
        with mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
            repaired = _check_wav(path, content) if content[:4] == b"RIFF" else None
            frame_count = file.frames if content[:4] == b"RIFF" else _check_length(path, content, file)
        if repaired is None:
            yield file, frame_count
        else:
            with soundfile.SoundFile(repaired) as repaired_file:
                yield repaired_file, repaired_file.frames


def check_decoded_audio(path: Path, file: soundfile.SoundFile, samples: np.ndarray, expected_count: int) -> None:
    """Check the float32 `samples` (frames x channels) from reading `expected_count` frames of `file` at `path`."""
    tolerance = MP3_OVERHEAD_FRAMES * _get_mp3_frame_length(file) if file.format == "MP3" else 0
    if len(samples) < expected_count - tolerance:
        _raise_damaged(path, f"only {len(samples):,} of {expected_count:,} samples can be decoded")
    if file.format == "FLAC" and len(samples) == file.frames:
        with path.open("rb") as raw:
            header = raw.read(42)
        if header.startswith(b"fLaC") and any(checksum := header[26:]):  # STREAMINFO's MD5 sum is optional
            bit_depth = (int.from_bytes(header[20:22]) >> 4 & 31) + 1
            integers = (samples.ravel() * 2 ** (bit_depth - 1)).astype("<i4").view(np.uint8).reshape(-1, 4)
            if hashlib.md5(integers[:, : (bit_depth + 7) // 8].tobytes(), usedforsecurity=False).digest() != checksum:
                _raise_damaged(path, f"the {len(samples):,} samples that its header declares fail its MD5 check")


def _raise_damaged(path: Path, reason: str) -> NoReturn:
    raise UserError(f"{path} is damaged: {reason}. Restore the file, or re-encode it with ffmpeg.")


def _check_wav(path: Path, content: mmap.mmap) -> io.BytesIO | None:
    """Return a copy with corrected sizes if the header's were never filled in."""
    start = 12
    while start < len(content) and content[start : start + 4] != b"data":
        size = _read_size(content, start)
        start += 8 + size + size % 2
    if start + 8 > len(content):
        return None  # libsndfile tolerates some misaligned chunks
    declared, available = _read_size(content, start), len(content) - start - 8
    if declared > available:
        if declared < UNKNOWN_WAV_SIZE and _read_size(content, 0) + 8 != len(content):
            _raise_damaged(path, f"its header declares {declared:,} bytes of audio, but it ends after {available:,}")
        return None
    end = start + 8 + declared
    if _is_wav_trailer(content, end + declared % 2) or _is_wav_trailer(content, end):
        return None
    if declared:
        if available - declared <= MAX_PADDING_BYTES and not any(content[end:]):
            return None
        _raise_damaged(path, f"its header declares {declared:,} bytes of audio, but {available:,} follow it")
    repaired = io.BytesIO(content)
    for offset, size in ((4, len(content) - 8), (start + 4, available)):
        repaired.seek(offset)
        repaired.write(min(size, 2**32 - 1).to_bytes(4, "little"))
    repaired.seek(0)
    return repaired


def _read_size(content: mmap.mmap, chunk_start: int) -> int:
    return int.from_bytes(content[chunk_start + 4 : chunk_start + 8], "little")


def _is_wav_trailer(content: mmap.mmap, start: int) -> bool:
    """Whether what follows `start` is nothing or metadata, and not more audio."""
    if len(content) - start < 2 or content[start : start + 16].startswith(TRAILING_TAGS):
        return True
    name = content[start : start + 4]
    is_chunk = name != b"RIFF" and bool(re.fullmatch(rb"[\w ]{4}", name))
    return is_chunk and (name == b"LIST" or start + 8 + _read_size(content, start) <= len(content))


def _check_length(path: Path, content: mmap.mmap, file: soundfile.SoundFile) -> int:
    """Return the frame count of a file that is not RIFF."""
    if file.frames >= UNKNOWN_FRAME_COUNT:
        _raise_damaged(path, "its header gives no length")
    if file.subtype == "MPEG_LAYER_III":
        return _check_mp3(path, content, file)
    if file.format == "OGG":
        _check_ogg(path, content)
    elif file.format == "NIST":
        if (declared := re.search(rb"sample_count -i (\d+)", content[:1024])) and int(declared[1]) > file.frames:
            _raise_damaged(path, f"its header declares {int(declared[1]):,} samples, but it has {file.frames:,}")
    else:  # AIFF, AU, RF64 and others, for which libsndfile logs a mismatch
        sizes = re.findall(r"(?i)(?:riff|riff size|SSND|data size) *: (\d+) \(should be (\d+)\)", file.extra_info)
        if any(int(actual) + 1 < int(declared) < UNKNOWN_WAV_SIZE for declared, actual in sizes):
            _raise_damaged(path, "it is shorter than its header declares")
        if not file.frames and len(content) > MAX_PADDING_BYTES:
            _raise_damaged(path, f"its header declares no audio, but it takes {len(content):,} bytes")
    return file.frames


def _check_ogg(path: Path, content: mmap.mmap) -> None:
    start, flags = 0, OGG_FIRST_PAGE
    while content[start : start + 4] == b"OggS" and start + 27 <= len(content):
        previous_flags, flags = flags, content[start + 5]
        if flags & OGG_FIRST_PAGE and not previous_flags & OGG_FIRST_PAGE:
            _raise_damaged(path, "it holds several Ogg streams in sequence, of which only the first would be decoded")
        body = start + 27 + content[start + 26]
        start = body + sum(content[start + 27 : body])
    if start > len(content) or not flags & OGG_LAST_PAGE:
        _raise_damaged(path, "its Ogg stream is truncated")


def _get_mp3_frame_length(file: soundfile.SoundFile) -> int:
    return 1152 if file.samplerate >= 32_000 else 576


def _check_mp3(path: Path, content: mmap.mmap, file: soundfile.SoundFile) -> int:
    """Count the MPEG frames. Without a Xing header, libsndfile estimates the length from the first one's bit rate."""
    frame_length = _get_mp3_frame_length(file)
    start = mpeg_frame_count = declared_count = 0
    while len(header := content[start : start + 10]) == 10:
        if header.startswith(b"ID3"):
            start += 10 + sum(byte << 7 * (3 - index) for index, byte in enumerate(header[6:]))
            continue
        bitrate = MP3_BITRATES[frame_length == 1152][header[2] >> 4]
        if header[0] != 0xFF or header[1] & 0xE6 != 0xE2 or not bitrate:
            if not mpeg_frame_count and (start := content.find(b"\xff", start + 1)) > 0:  # padding after a tag
                continue
            break
        if not mpeg_frame_count and (xing := re.search(rb"(?s)(?:Xing|Info)(.{8})", content[start : start + 50])):
            declared_count = int.from_bytes(xing[1][4:]) if xing[1][3] & 1 else 0
        mpeg_frame_count += 1
        start += frame_length * 125 * bitrate // file.samplerate + (header[2] >> 1 & 1)
    if not mpeg_frame_count:  # a free-format stream declares no frame sizes
        return file.frames
    remainder = content[start:].lstrip(b"\0")
    is_corrupt = len(remainder) > MAX_PADDING_BYTES and not remainder.startswith(TRAILING_TAGS)
    if start > len(content) or is_corrupt or mpeg_frame_count < declared_count:
        _raise_damaged(path, f"its MP3 stream is truncated or corrupt after {mpeg_frame_count:,} frames")
    sample_count = mpeg_frame_count * frame_length
    if file.frames < sample_count - MP3_OVERHEAD_FRAMES * frame_length:
        _raise_damaged(path, f"its header gives {file.frames:,} samples, but its frames hold {sample_count:,}")
    return min(file.frames, sample_count)
