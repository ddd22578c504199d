"""Errors that the command line prints without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

EXIT_CODE = 2  # of the command, after a UserError
PREFIX = "fedbench: "  # of its message


class UserError(Exception):
    """An invalid config or input. The message states the problem and how to fix it."""


class IncompatibleOptionsError(UserError):
    """A combination of options that cannot run. A sweep skips the job instead of failing it."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a failed import into a `UserError` that says that `feature` needs the optional dependency `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{feature} needs {error.name}. {describe_installation(extra)}") from error


def describe_installation(extra: str) -> str:
    """Return the instructions for installing the optional dependency `extra`."""
    return f"Run pip install '.[{extra}]' in fedbench's source directory, or replace the dot with the wheel's path."
