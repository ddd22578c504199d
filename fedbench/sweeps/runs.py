"""The runs in a directory, each labeled by the settings that distinguish it from the others."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbench._internal.identity import compute_digest, compute_job_id, is_execution_key
from fedbench.reporting.result_file import RESULT_NAME, read_latest

MISSING = object()
ATTACK_PREFIXES = ("attack.", "prior")


@dataclass
class Run:
    """One job of a sweep. Its labels omit the setting whose dotted key is `without`.

    Attributes:
        directory: The job's output directory.
        outcome: The content of its `result.json`.
        settings: The values that vary among the sweep's runs, by dotted key.
    """

    directory: Path
    outcome: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return self.outcome["status"]

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        return self.outcome["metrics"]

    @property
    def config(self) -> dict[str, Any]:
        return self.outcome["config"]

    @property
    def seed(self) -> Any:
        return self.config.get("seed")

    @property
    def defense_names(self) -> list[str]:
        return list(stack) if isinstance(stack := self.config.get("defense"), dict) else []

    def get_attack_label(self, without: str = "") -> str:
        return self._format_label(self.get_choice("attack"), ATTACK_PREFIXES, without)

    def get_defense_label(self, without: str = "") -> str:
        return self._format_label("+".join(self.defense_names) or "none", ("defense.",), without)

    def get_scenario_label(self, without: str = "") -> str:
        other_keys = tuple(key for key in self.settings if not key.startswith((*ATTACK_PREFIXES, "defense.")))
        return self._format_label(self.get_choice("dataset"), other_keys, without)

    def get_choice(self, group: str) -> str:
        """Return the name of the option chosen in `group` or, for a config that was not composed, of its class."""
        return self._choices.get(group) or get_target(self.config.get(group)).rpartition(".")[2] or "none"

    def get_value(self, key: str) -> Any:
        """Return the option or the config value at the dotted `key`, or `MISSING`."""
        if key in self._choices:
            return self._choices[key]
        node: Any = self.config
        for part in key.split("."):
            node = node.get(part, MISSING) if isinstance(node, dict) else MISSING
        return node

    @property
    def _choices(self) -> dict[str, str]:
        return self.config.get("origin", {}).get("choices", {})

    def _format_label(self, name: str, prefixes: tuple[str, ...], without: str) -> str:
        defense_prefix = f"defense.{self.defense_names[0]}." if len(self.defense_names) == 1 else "defense."
        assignments = [
            f"{key.removeprefix(defense_prefix).removeprefix('attack.')}={format_value(value)}"
            for key, value in self.settings.items()
            if key.startswith(prefixes) and key != without
        ]
        return " ".join([name, *assignments])


def read_runs(directory: Path) -> list[Run]:
    """Return the runs at any depth under `directory`, sorted by dataset, defense, attack and settings."""
    runs = [Run(file.parent, read_latest(file.parent)) for file in sorted(directory.rglob(RESULT_NAME))]
    changed_keys = {key for run in runs for key in run.config.get("origin", {}).get("changed", ())}
    for key in sorted(changed_keys - {"seed", "attack", "defense", "dataset", "experiment"}):
        run_values = [(run, value) for run in runs if (value := run.get_value(key)) is not MISSING]
        if not is_execution_key(key) and len({format_value(value) for _, value in run_values}) > 1:
            for run, value in run_values:
                run.settings[key] = value
    _disambiguate_labels([run for run in runs if run.config])
    return sorted(runs, key=_get_sort_key)


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` grouped by `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def get_target(node: object) -> str:
    """Return the `_target_` of the config `node`, or an empty string."""
    return str(node.get("_target_", "")) if isinstance(node, dict) else ""


def format_value(value: Any) -> str:
    """Return the config `value` as it appears in a label."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _disambiguate_labels(runs: Sequence[Run]) -> None:
    """Label runs whose configs differ without an override, as after an edit to a YAML file, so none are averaged."""

    def hash_setup(run: Run) -> str:
        return compute_job_id(run.config | {"seed": None, "defense": None})

    def hash_defenses(run: Run) -> str:
        return compute_digest(run.config.get("defense"))

    def find_ambiguous(get_label: Callable[[Run], str], hash_config: Callable[[Run], str]) -> list[Run]:
        groups = group_by(runs, lambda run: (run.get_scenario_label(), get_label(run))).values()
        return [run for group in groups if len(set(map(hash_config, group))) > 1 for run in group]

    if len({run.get_choice("experiment") for run in find_ambiguous(Run.get_attack_label, hash_setup)}) > 1:
        for run in runs:
            run.settings["experiment"] = run.get_choice("experiment")
    # These runs stay in one scenario, so that a defense is still evaluated against all of them.
    for run in find_ambiguous(Run.get_attack_label, hash_setup):
        run.settings["attack.config"] = hash_setup(run)
    for run in find_ambiguous(Run.get_defense_label, hash_defenses):
        run.settings["defense.config"] = hash_defenses(run)


def _get_sort_key(run: Run) -> tuple[Any, ...]:
    values = [*run.settings.items(), ("seed", run.seed)]
    ranked = [(key, 0, value) if is_number(value) else (key, 1, format_value(value)) for key, value in values]
    return run.get_choice("dataset"), run.defense_names, run.get_choice("attack"), ranked
