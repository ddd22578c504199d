"""The schema of `fl=deployed`."""

from pydantic import Field

from fedbench.settings import OnSpeech


class Deployed(OnSpeech):
    """An audit of a recognizer that was trained elsewhere.

    Attributes:
        recogniser: The audited recognizer, in any form that `open_recogniser` accepts.
        non_members: The speakers that it was not trained on: a list of speaker IDs, or the path of another corpus.
        references: Other recognizers, whose transcripts calibrate the difficulty of each recording.
        language: The language for a multilingual Whisper model. None detects it.
    """

    recogniser: str | None = None
    non_members: list[str | int] | str | None = None
    references: list[str] = Field(default_factory=list)
    language: str | None = None
