"""Opening the speech recognizer that a user names."""

import reprlib
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path

import torch

from fedbench._internal.plugins import load_function
from fedbench._internal.progress import track_progress
from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.data.speech.corpus import Utterance
from fedbench.data.tables.reader import TABLE_SUFFIXES
from fedbench.errors import UserError
from fedbench.services.recorded import RecordedAnswers
from fedbench.tasks.transcripts import Answer

Recognizer = Callable[[Sequence[Utterance]], list[Answer]]


def open_recogniser(
    spec: str, device: torch.device, cache: Path, *, language: str | None = None, setting: str = "recogniser"
) -> Recognizer:
    """Return a function that maps utterances to their transcripts and confidences.

    Args:
        spec: A CSV of transcripts, `file.py:function`, `package.module:function`, or a Hugging Face ID or directory.
        device: The device of a Hugging Face model.
        cache: The cache directory for the transcripts of a Hugging Face model.
        language: The language for a multilingual Whisper model, which otherwise detects it.
        setting: The config key that gave `spec`, for error messages.
    """
    path = Path(spec).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES:
        return RecordedAnswers(path)
    if not path.is_dir() and (":" in spec or path.suffix == ".py"):
        return _open_function(spec, setting)
    from fedbench.services.pretrained import open_pretrained  # transformers takes seconds to import

    return open_pretrained(spec, device, cache, language, setting)


def _open_function(spec: str, setting: str) -> Recognizer:
    """Wrap the user's function. Its results are not cached, since it may call a service that changes."""
    function, name = load_function(spec, setting), f"{setting}={spec}"
    if not callable(function):
        raise UserError(f"{name} is a {type(function).__name__}, not a function.")

    def transcribe(utterance: Utterance) -> Answer:
        samples = read_audio(utterance).numpy()
        try:
            result = function(samples, SAMPLE_RATE)
        except Exception as error:  # the user's code can raise any exception
            raise UserError(
                f"{name}, called with the waveform and sample rate of {utterance.name}, raised {error!r}"
            ) from error
        match result:
            case str(text) | (str(text), None):
                return Answer(text)
            case (str(text), Real() as confidence) if not isinstance(confidence, bool) and 0 <= float(confidence) <= 1:
                return Answer(text, float(confidence))
        raise UserError(
            f"{name} returned {reprlib.repr(result)} for {utterance.name}. It should return a string ('' for an empty "
            "transcript), or a string and a confidence, a float from 0 to 1."
        )

    return lambda utterances: [transcribe(utterance) for utterance in track_progress(utterances, "transcribing")]
