"""Loading of user code, which only a config can name."""

import logging
import pkgutil
import runpy
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from fedbench._internal.catalog import find_options, list_shipped_options
from fedbench.errors import UserError

log = logging.getLogger(__name__)


def register_config_directories(hydra_config: Any) -> None:
    """Let `_target_` name the modules in the config directories of `hydra_config`, the `hydra` node of a config."""
    for source in hydra_config.runtime.config_sources:
        if source.schema == "file" and source.provider != "main":
            _register_directory(source.path)


@cache
def _register_directory(directory: str) -> None:
    sys.path.append(directory)  # last, so that a module there never shadows a library
    shipped = list_shipped_options()
    for group, options in find_options(Path(directory)).items():
        for name in options.keys() & shipped.get(group, {}).keys():
            log.warning("%s is ignored because fedbench ships %s=%s. Rename the file.", options[name], group, name)


def load_function(name: str, setting: str) -> Callable[..., Any]:
    """Import a user-defined function.

    Args:
        name: `file.py:function` or `package.module:function`.
        setting: The config key that holds `name`, for error messages.
    """
    source, _, function = name.rpartition(":")
    if not source:
        raise UserError(f"{setting}={name} should be file.py:function or package.module:function.")
    try:
        if source.endswith(".py"):
            return runpy.run_path(str(Path(source).expanduser()))[function]
        return pkgutil.resolve_name(name)
    except (OSError, ImportError, AttributeError, KeyError, ValueError) as error:
        raise UserError(f"{setting}={name} cannot be loaded: {error!r}") from error
