"""Reader for a Kaldi data directory: wav.scp, text, utt2spk and, optionally, segments."""

import math
from collections.abc import Iterator
from pathlib import Path

from fedbench.data.speech.corpus import Utterance
from fedbench.data.speech.index_files import find_file, read_index
from fedbench.data.speech.pipes import AudioSource, parse_pipe
from fedbench.errors import UserError

INDEX_NAMES = ("wav.scp", "text", "utt2spk", "segments")


def iter_kaldi_utterances(directory: Path) -> Iterator[Utterance]:
    """Yield the utterances of the Kaldi data directory `directory`."""
    scp_path, text_path, speaker_path, segments_path = (directory / name for name in INDEX_NAMES)
    # Kaldi resolves paths against its working directory, which is usually two levels above data/train.
    roots = [directory.resolve(), *directory.resolve().parents[:2], Path.cwd()]
    recordings = {key: _find_recording(scp_path, key, entry, roots) for key, entry in read_index(scp_path).items()}
    speakers, texts = read_index(speaker_path), read_index(text_path)
    has_segments = segments_path.exists()
    segments = read_index(segments_path) if has_segments else {}
    for name in segments if has_segments else recordings:
        key, span = _parse_segment(segments_path, name, segments[name]) if has_segments else (name, None)
        if key not in recordings:
            raise UserError(f"{segments_path} cuts {name} from {key}, which {scp_path} does not list.")
        if not speakers.get(name):
            raise UserError(f"{speaker_path} gives no speaker for {name}.")
        if name not in texts:
            raise UserError(f"{text_path} has no line for {name}. For an empty transcript, list only the ID.")
        path, source = recordings[key]
        yield Utterance(name, speakers[name], texts[name], path, span, source.channel, source.max_sample_rate)


def _find_recording(scp_path: Path, key: str, entry: str, roots: list[Path]) -> tuple[Path, AudioSource]:
    try:
        source = parse_pipe(entry) if entry.endswith("|") else AudioSource(entry)
    except ValueError as error:
        raise UserError(
            f"{scp_path} gives a command for {key} that fedbench cannot reproduce: {error}. It runs no commands, so "
            f"save the output of this one and name that file instead: {entry}"
        ) from error
    for root in roots:
        if path := find_file(root, source.path):
            return path, source
    raise UserError(
        f"{scp_path} gives {source.path!r} for {key}, but there is no such file. Paths are absolute, or relative to "
        f"{roots[0]}, one of the two directories above it, or the working directory."
    )


def _parse_segment(segments_path: Path, name: str, entry: str) -> tuple[str, tuple[float, float]]:
    try:
        key, start_text, end_text = entry.split()
        start, end = float(start_text), math.inf if float(end_text) == -1 else float(end_text)
        if not 0 <= start < end:
            raise ValueError(entry)
    except ValueError as error:
        raise UserError(
            f"{segments_path} gives {entry!r} for {name}. It should give a recording, a start and a later end, in "
            "seconds (-1: the end of the file), and no channel."
        ) from error
    return key, (start, end)
