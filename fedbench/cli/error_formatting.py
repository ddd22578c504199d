"""Formatting of Hydra's and OmegaConf's errors as one-line messages."""

import difflib
import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from fedbench.errors import UserError, describe_installation

USER_ERRORS = (UserError, HydraException, OmegaConfBaseException, OSError)


def format_error(error: Exception) -> str:
    """Return a message that names the cause of `error` and, where possible, the correct override."""
    cause = error.__cause__
    if isinstance(error, MissingConfigException):
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if name == "optuna":
            return f"A hyperparameter search requires Optuna. {describe_installation('search')}"
        hint = f"Choose from: {', '.join(error.options)}." if error.options else "See fedbench --help."
        return f"{group or 'config'}={name} does not exist. {hint}"
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"{error.override} is not of the form NAME=VALUE. See fedbench --help."
    if match := re.match("Ambiguous value for argument '(.*)'", str(error)):
        return f"{match[1]} has several values. Add -m to run one job per value, or put a list in brackets."
    if isinstance(cause, OmegaConfBaseException) and "not in struct" in str(cause):
        valid_keys = sorted(set(map(str, cause.parent_node)) - {"_target_", "hydra"})
        closest = difflib.get_close_matches(str(cause.key), valid_keys, n=1)
        hint = f"Did you mean {closest[0]}?" if closest else f"Valid keys: {', '.join(valid_keys) or 'none'}."
        return f"{cause.full_key} is not a setting. {hint}"
    if isinstance(error, OmegaConfBaseException):
        line = str(error).splitlines()[0]
        return line.partition("UserError raised while resolving interpolation: ")[2] or f"{error.full_key}: {line}"
    return str(error).strip()
