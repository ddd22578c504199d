"""The entries of a speech manifest: a table, Common Voice's TSV, NeMo's JSON Lines, or SpeechBrain's CSV or JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedbench.data.tables.json_files import JSON_SUFFIXES, JsonRecord, iter_json_records
from fedbench.data.tables.reader import has_columns, iter_table, normalize_heading
from fedbench.errors import UserError

PATH_HEADINGS = (
    *("path", "file", "file_path", "filepath", "file_name", "filename", "audio", "audio_path", "wav"),
    *("audio_filepath", "wav_path"),
)
COLUMNS = {
    "path": PATH_HEADINGS,
    "speaker": ("speaker", "speaker_id", "speaker_name", "spk_id", "client_id"),
    "text": ("text", "sentence", "transcript", "transcription", "wrd", "words"),
}
JSON_FIELDS = COLUMNS | {"speaker": (*COLUMNS["speaker"], "label")}  # in a table, `label` is rarely a speaker
NEMO_FIELDS = ("offset", "duration")
SPEECHBRAIN_FIELDS = ("id", "start", "stop", "duration", "channel")
# Other tables may have an id, start or offset column with any meaning, so these headings select the convention.
FORMAT_COLUMNS = {"nemo": ("audio_filepath",), "speechbrain": ("spk_id", "wrd", "words")}


@dataclass(frozen=True)
class ManifestEntry:
    """The unparsed fields of one utterance. A field that the manifest's format lacks is empty."""

    location: str  # identifies the entry in errors
    path: str
    speaker: str
    text: str
    id: str = ""
    offset: str = ""
    duration: str = ""
    start: str = ""
    stop: str = ""
    channel: str = ""


def is_manifest(path: Path) -> bool:
    """Return whether the table or JSON file at `path` has the fields of a manifest."""
    if path.suffix.lower() not in JSON_SUFFIXES:
        return has_columns(path, COLUMNS)
    first = next(iter_json_records(path, allow_keyed=True), None)
    names = map(normalize_heading, first.value) if first and isinstance(first.value, dict) else ()
    return not set(names).isdisjoint(PATH_HEADINGS)


def iter_entries(manifest: Path) -> Iterator[ManifestEntry]:
    """Yield the entries of `manifest` in file order."""
    if manifest.suffix.lower() in JSON_SUFFIXES:
        return map(_parse_json_record, iter_json_records(manifest, allow_keyed=True))
    return _iter_table_entries(manifest)


def _iter_table_entries(manifest: Path) -> Iterator[ManifestEntry]:
    names: tuple[str, ...] = ()
    if has_columns(manifest, COLUMNS | {"format": FORMAT_COLUMNS["nemo"]}):
        names = NEMO_FIELDS
    elif has_columns(manifest, COLUMNS | {"format": FORMAT_COLUMNS["speechbrain"], "id": ("id",)}):
        names = SPEECHBRAIN_FIELDS
    for row in iter_table(manifest, COLUMNS, {name: (name,) for name in names}):
        yield ManifestEntry(row.location, **row.cells)


def _parse_json_record(record: JsonRecord) -> ManifestEntry:
    if not isinstance(record.value, dict):
        raise UserError(f"{record.location} should be an object, but is {repr(record.value)[:60]}.")
    fields = _normalize_fields(record.value, record.location)
    if isinstance(segment := fields.get("wav"), dict):  # SpeechBrain's {"file": ..., "start": ..., "stop": ...}
        fields |= _normalize_fields(segment, record.location)
    values = {}
    for key, names in JSON_FIELDS.items():
        if not (name := next((name for name in names if name in fields), None)):
            raise UserError(f"{record.location} has no {key}. Give it under one of: {', '.join(names)}.")
        values[key] = _get_text(fields, name, record.location)
    fields["id"] = record.key
    for name in SPEECHBRAIN_FIELDS if record.key else NEMO_FIELDS:
        values[name] = _get_text(fields, name, record.location)
    return ManifestEntry(record.location, **values)


_normalize_name = lru_cache(maxsize=256)(normalize_heading)


def _normalize_fields(record: Mapping[str, Any], location: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if value is not None and fields.setdefault(name := _normalize_name(key), value) != value:
            raise UserError(f"{location} has two fields named {name}, apart from case and spaces. Keep one.")
    return fields


def _get_text(fields: Mapping[str, Any], name: str, location: str) -> str:
    """The JSON reader has already converted numbers to strings."""
    if not isinstance(value := fields.get(name, ""), str):
        raise UserError(f"{location}: {name} should be text or a number, but is {repr(value)[:60]}.")
    return value.strip()
