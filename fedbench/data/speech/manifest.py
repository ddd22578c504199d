"""Reader for a manifest of recordings: resolves each entry to an audio file and a time span."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import soundfile

from fedbench.data.speech.audio_integrity import open_audio
from fedbench.data.speech.corpus import Corpus, Utterance, build_corpus
from fedbench.data.speech.index_files import find_file
from fedbench.data.speech.manifest_entries import ManifestEntry, iter_entries
from fedbench.errors import UserError

CLIP_DIRECTORY = "clips"  # Common Voice's
ROOT_PLACEHOLDER = re.compile(r"(\$?\{\w+\}|\$\w+)/+")  # SpeechBrain's {data_root}/ or $data_root/, under any name
DURATION_TOLERANCE_SECONDS = 0.1  # manifests round their durations
CHANNELS = {"A": 0, "B": 1}  # of a telephone call


def read_manifest(manifest: Path, data_root: Path | None = None) -> Corpus:
    """Read `manifest`. `data_root` replaces a leading placeholder, and is searched first for any relative path."""

    def describe_conflict(*indices: int) -> str:
        first, other = (next(islice(iter_entries(manifest), index, None)) for index in indices)
        first_location = first.location.removesuffix(f" of {manifest}")
        return (
            f"{other.location} gives {other.id or other.path} another speaker, text or segment than "
            f"{first_location[0].lower()}{first_location[1:]} does."
        )

    return build_corpus(_iter_utterances(manifest, data_root), manifest, describe_conflict=describe_conflict)


def _iter_utterances(manifest: Path, data_root: Path | None) -> Iterator[Utterance]:
    """An utterance without an id is named by its path from the manifest's directory, and its span."""
    directory = manifest.parent.resolve()
    given_roots = [data_root.resolve()] if data_root else []
    placeholder_roots = given_roots or [directory, *directory.parents[:2], Path.cwd()]
    roots = [*given_roots, directory, directory / CLIP_DIRECTORY]
    spellings: dict[str, str] = {}
    for entry in iter_entries(manifest):
        for key in ("path", "speaker"):
            if not getattr(entry, key):
                raise UserError(f"{entry.location} has no {key}.")
        path, speaker = _find_audio(entry, roots, placeholder_roots), unicodedata.normalize("NFC", entry.speaker)
        # Two spellings could make one speaker both a member and a non-member.
        if (other := spellings.setdefault(speaker.casefold(), speaker)) != speaker:
            raise UserError(
                f"{entry.location} has the speaker {speaker}, and an earlier row has {other}. Use one spelling."
            )
        name = path.as_posix().removeprefix(f"{directory.as_posix()}/")
        if span := _get_span(entry, path):
            name += f"@{span[0]:.3f}-{span[1]:.3f}"
        yield Utterance(entry.id or name, speaker, entry.text, path, span, CHANNELS.get(entry.channel))


def _find_audio(entry: ManifestEntry, roots: list[Path], placeholder_roots: list[Path]) -> Path:
    text = os.path.expanduser(entry.path.replace("\\", "/"))  # noqa: PTH111  Path's raises on ~name.wav
    candidates = [(root, text) for root in roots]
    if placeholder := ROOT_PLACEHOLDER.match(text):
        candidates += [(root, text[placeholder.end() :]) for root in placeholder_roots]
    candidates.append((roots[-1], f"{text}.mp3"))  # early Common Voice releases omit the suffix
    for root, relative_path in candidates:
        if path := find_file(root, os.path.normpath(relative_path)):
            return Path(os.path.normpath(path))
    if placeholder:
        raise UserError(
            f"{entry.location} names {entry.path}, but there is no such file under "
            f"{', '.join(map(str, placeholder_roots))}. Set dataset.data_root to what {placeholder[1]} stands for."
        )
    raise UserError(
        f"{entry.location} names {entry.path}, but {roots[0] / text} is not a file. Paths are absolute, or "
        f"relative to the manifest, to {CLIP_DIRECTORY}/ beside it or to dataset.data_root."
    )


def _get_span(entry: ManifestEntry, path: Path) -> tuple[float, float] | None:
    """Return the start and end in seconds, or None for the whole file."""
    if not (entry.start or entry.stop if entry.id else entry.offset or entry.duration):
        return None
    try:
        with open_audio(path) as (file, frame_count):
            sample_rate = file.samplerate
    except (OSError, TypeError, soundfile.SoundFileError) as error:
        raise UserError(f"{entry.location} names {path}, which is not a readable audio file: {error}") from error
    duration = _parse_number(entry, "duration")
    if entry.id:
        start, end = _get_speechbrain_span(entry, duration, sample_rate)
    else:
        start = _parse_number(entry, "offset")
        end = start + (duration or math.inf)
    return None if start == 0 and end >= frame_count / sample_rate - DURATION_TOLERANCE_SECONDS else (start, end)


def _get_speechbrain_span(entry: ManifestEntry, duration: float, sample_rate: int) -> tuple[float, float]:
    start, stop = _parse_number(entry, "start"), _parse_number(entry, "stop")
    if not entry.stop or stop == start:  # SpeechBrain then reads to the end
        stop = math.inf
    if start < stop:
        if abs(stop - start - duration) <= DURATION_TOLERANCE_SECONDS:  # some recipes write seconds
            return start, stop
        if start.is_integer() and (stop == math.inf or stop.is_integer()):
            return start / sample_rate, stop / sample_rate
    raise UserError(
        f"{entry.location} has start={entry.start} and stop={entry.stop}. They should be increasing sample indices, "
        "or seconds that differ by the duration."
    )


def _parse_number(entry: ManifestEntry, field: str) -> float:
    """An empty field is 0."""
    text = getattr(entry, field)
    if field == "duration":  # rarely reaches a thousand, so a comma is a decimal separator
        text = text.replace(",", ".")
    try:
        if 0 <= (number := float(text or 0)) < math.inf:
            return number
    except ValueError:
        pass
    raise UserError(f"{entry.location} has {field}={text!r}, which should be a non-negative number such as 1.5.")
