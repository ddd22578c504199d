"""Overrides of keys that only some options of a swept group have.

Hydra validates each override against every job, and against a config in which the swept groups have their defaults. It
would reject `defense=none,noise defense.noise.sigma=1` and `attack=dlg,idlg attack.steps=9` without the `++` prefix.
"""

import re
from collections.abc import Sequence
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from omegaconf import DictConfig, OmegaConf

from fedbench._internal.catalog import list_options
from fedbench.config import compose


def force_swept_overrides(overrides: Sequence[str], config_dir: str | None = None) -> list[str]:
    """Prefix `++` to each override whose key belongs to a swept option.

    Other overrides are unchanged, so Hydra still rejects a mistyped key before any job starts.

    Args:
        overrides: The command line's overrides.
        config_dir: The directory of the user's options, if any.
    """
    catalog = list_options(config_dir)
    by_group = {group: text for text in overrides if (group := text.partition("=")[0]) in catalog}
    parsed = zip(by_group, OverridesParser.create().parse_overrides(list(by_group.values())), strict=True)
    swept = {group: names for group, override in parsed if (names := _list_swept_options(override, [*catalog[group]]))}
    fixed = [text for group, text in by_group.items() if group not in swept]
    defenses = re.findall(r"[\w-]+", " ".join(swept.pop("defense", ())))  # including those inside lists
    choices = [f"{group}={name}" for group, names in swept.items() for name in names]

    @cache
    def compose_with(*choice: str) -> DictConfig:
        return compose([*fixed, *choice], config_dir)

    def needs_prefix(key: str) -> bool:
        if key.startswith(tuple(f"defense.{name}." for name in defenses)):
            return True
        if not (choices and re.fullmatch(r"(?!hydra\.)\w+(\.\w+)+", key)):
            return False
        return not _has_key(compose_with(), key) and any(_has_key(compose_with(choice), key) for choice in choices)

    return [f"++{text}" if needs_prefix(text.partition("=")[0]) else text for text in overrides]


def _list_swept_options(override: Override, options: list[str]) -> list[str]:
    if isinstance(pattern := override.value(), Glob):
        return pattern.filter(options)
    return list(override.sweep_string_iterator()) if override.is_choice_sweep() else []


def _has_key(config: DictConfig, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    return isinstance(node := OmegaConf.select(config, parent), DictConfig) and name in list(node)
