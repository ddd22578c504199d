"""What makes two jobs the same."""

import hashlib
import json
import pkgutil
from contextlib import suppress
from typing import Any

# These keys say where a job runs and what becomes of its result, and not what the result is.
EXECUTION_KEYS = ("hydra", "hardware", "logger", "data_dir", "cache_dir", "objective", "origin")


def is_execution_key(key: str) -> bool:
    """Return whether the dotted `key` has no effect on the result. Of the hardware, only the precision has one."""
    return key.partition(".")[0] in EXECUTION_KEYS and key != "hardware.precision"


def compute_job_id(config: dict[str, Any]) -> str:
    """Hash what determines the result of the resolved `config`.

    A shipped option counts by its class name, and a key at its schema's default does not count. Moving a class or
    adding a key with a default therefore keeps every ID. Changing a schema's default needs a migration.
    """
    return compute_digest(select_result_inputs(_normalize_node(config)))


def select_result_inputs(config: dict[str, Any]) -> list[Any]:
    """Return the settings of `config` that affect the result, the order of its defenses, and any reduced precision."""
    settings = {key: value for key, value in config.items() if key not in EXECUTION_KEYS}
    defense_order = list(defenses) if isinstance(defenses := config.get("defense"), dict) else []
    precision = hardware.get("precision") if isinstance(hardware := config.get("hardware"), dict) else None
    return [settings, defense_order] + ([] if precision in (None, "float32") else [precision])


def apply_resolved_settings(config: dict[str, Any], settings: dict[str, str]) -> dict[str, Any]:
    """Return a copy of `config` in which each `auto` under a dotted key of `settings` has that key's value."""

    def resolve_node(node: Any, key: str) -> Any:
        if isinstance(node, dict):
            return {name: resolve_node(child, f"{key}.{name}" if key else name) for name, child in node.items()}
        return settings.get(key, node) if node == "auto" else node

    return resolve_node(config, "")


def compute_digest(content: object) -> str:
    """Return a 10-digit hexadecimal hash of `content` as JSON."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()[:10]


def _normalize_node(node: Any, schema: Any = None) -> Any:
    if not isinstance(node, dict):
        return node
    if (target := str(node.get("_target_"))).startswith("fedbench."):
        node = node | {"_target_": target.rpartition(".")[2]}
        with suppress(ImportError, AttributeError, ValueError):  # the job itself reports an invalid target
            schema = pkgutil.resolve_name(target)
    fields = getattr(schema, "model_fields", {})
    return {
        key: _normalize_node(value, getattr(fields.get(key), "annotation", None))
        for key, value in node.items()
        if key not in fields or value != fields[key].get_default(call_default_factory=True)
    }
