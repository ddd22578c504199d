"""The base of every config schema.

Schemas import no heavy library, so an invalid value is rejected before torch loads. Calling a schema builds the object
that it describes, and only that call imports the implementation.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

Probability = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Modality = Literal["images", "speech", "text"]


class Settings(BaseModel):
    """An immutable, strictly validated config schema. Subclasses declare one pydantic field per config key.

    Attributes:
        media: The modalities that the option provides or supports. Empty means any.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    media: ClassVar[tuple[Modality, ...]] = ()


class OnImages(Settings):
    """An option for image data."""

    media = ("images",)


class OnSpeech(Settings):
    """An option for speech data."""

    media = ("speech",)


class OnText(Settings):
    """An option for text data."""

    media = ("text",)


def format_validation_error(problem: Any, group: str = "") -> str:
    """Format `problem`, an item of pydantic's `ValidationError.errors()`, with `group` as the prefix of its key."""
    key = ".".join(str(part) for part in (group, *problem["loc"]) if part != "") or "the file"
    match problem["type"]:
        case "extra_forbidden":
            return f"{key} is not a setting"
        case "missing":
            return f"{key} needs a value"
        case "model_type":
            return f"{key} should hold `name: value` pairs"
        case "value_error":
            return f"{key}: {problem['ctx']['error']}"
    return f"{key}={problem['input']}: {problem['msg'].replace('Input', 'it', 1)}"
