"""Tab completion in bash. Hydra's stops at a sweep's commas, a list's bracket, a flag and --config-dir."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedbench._internal.catalog import Catalog, list_options
from fedbench.config import compose
from fedbench.errors import UserError

SHELL_COMMANDS = {
    # Without a candidate, as for a path, bash falls back to file names.
    "install=bash": "complete -o nospace -o default -C 'fedbench -sc query=bash 2>/dev/null' fedbench",
    "uninstall=bash": "complete -r fedbench",
}
FLAGS = ("--cfg", "--config-dir", "--help", "--hydra-help", "--info", "--multirun", "--resolve", "--version")
CONFIG_DIR_FLAGS = ("--config-dir", "-cd")
HYDRA_KEYS = {"run": {"dir": None}, "sweep": {"dir": None}}  # the only keys under `hydra` that are completed


def handle_completion_request(arguments: Sequence[str]) -> str | None:
    """Return the text to print if the command-line `arguments` are a bash completion request, and None otherwise."""
    match arguments:
        case ["-sc" | "--shell-completion", request] if request in SHELL_COMMANDS:
            return SHELL_COMMANDS[request]
        case ["-sc", "query=bash", _, suffix, _]:  # bash appends the command, the text to replace and the previous word
            line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
            _, *preceding, word = re.split(r"\s+", re.sub("['\"]", "", line.lstrip()))
            return "\n".join(text[len(word) - len(suffix) :] for text in list_completions(preceding, word))
    return None


def list_completions(preceding: Sequence[str], word: str) -> list[str]:
    """Return the completions of `word` after the `preceding` words. One that cannot be extended ends in a space."""
    return sorted({candidate for candidate in _iter_candidates(preceding, word) if candidate.startswith(word)})


def _iter_candidates(preceding: Sequence[str], word: str) -> Iterator[str]:
    previous = preceding[-1] if preceding else None
    if previous in CONFIG_DIR_FLAGS or preceding[:1] == ["report"]:
        return
    tokens = [part for text in preceding for part in (text.split("=", 1) if text.startswith("--") else [text])]
    config_dir = next((value for flag, value in pairwise(tokens) if flag in CONFIG_DIR_FLAGS), None)
    catalog = list_options(config_dir)
    key, separator, value = word.partition("=")
    if previous in ("--cfg", "-c"):
        yield from ("job ", "hydra ", "all ")
    elif word.startswith("-"):
        yield from (f"{flag} " for flag in FLAGS)
    elif separator:
        prefix = word.removesuffix(re.split(r"[\[,]", value)[-1])
        yield from (prefix + name for name in catalog.get(key, ()))
    else:
        yield from (f"{group}=" for group in catalog)
        if not preceding:
            yield "report "
        with suppress(HydraException, OmegaConfBaseException, UserError):  # an invalid override earlier in the line
            config: Any = OmegaConf.to_container(compose(list(_iter_group_overrides(preceding, catalog)), config_dir))
            yield from _iter_keys(config | {"hydra": HYDRA_KEYS}, word.split(".")[:-1])


def _iter_group_overrides(words: Sequence[str], catalog: Catalog) -> Iterator[str]:
    """Reduce a sweep to one job, which has every listed defense and the first option of any other group."""
    for group, _, value in (word.partition("=") for word in words):
        if names := [name for name in dict.fromkeys(re.split(r"[\[\],]", value)) if name in catalog.get(group, ())]:
            yield f"defense=[{','.join(names)}]" if group == "defense" else f"{group}={names[0]}"


def _iter_keys(node: Any, path: list[str]) -> Iterator[str]:
    for part in path:
        node = node.get(part) if isinstance(node, dict) else None
    for name, child in node.items() if isinstance(node, dict) else ():
        if name not in ("_target_", "_partial_", "origin") and child != {}:
            yield ".".join([*path, str(name)]) + ("." if isinstance(child, dict) else "=")
