"""One client's update as files: writing them from a user's own training code, and reading them back."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedbench.captures.writer import capture, write_capture

__all__ = ["capture", "write_capture"]


def __getattr__(name: str) -> Any:
    # The writer imports torch, which would delay the validation of capture.yaml.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedbench.captures import writer

    return getattr(writer, name)
