"""Reading configs and checkpoint directories that release 0.1.0 stored."""

import logging
from pathlib import Path
from typing import Any

from fedbench._internal.identity import compute_digest, select_result_inputs

log = logging.getLogger(__name__)

# Prefixes of `_target_` values in release 0.1.0, and where those classes are now.
MOVED_TARGETS = {
    "fedbench.attacks.audio.": "fedbench.attacks.speaker.",
    "fedbench.attacks.backdoor.": "fedbench.attacks.poisoning.",
    "fedbench.attacks.baselines.": "fedbench.attacks.mgan_ai.baselines.",
    "fedbench.attacks.mgan_ai.settings.Active": "fedbench.attacks.mgan_ai.settings.ActiveMganAi",
    "fedbench.attacks.mgan_ai.settings.Anonymous": "fedbench.attacks.mgan_ai.settings.AnonymousMganAi",
    "fedbench.attacks.mgan_ai.settings.Passive": "fedbench.attacks.mgan_ai.settings.MganAi",
    "fedbench.federation.settings.Recipe": "fedbench.federation.settings.TrainingConfig",
    "fedbench.hardware.": "fedbench._internal.hardware.",
    "fedbench.priors.": "fedbench.models.priors.",
}
# Dataset keys that release 0.1.0 lacked, with the value that gives its behavior.
ADDED_DATASET_KEYS = {"data_root": None}
ADDED_POISONER_KEYS = {"arrives_last": False}
ADDED_PROTEGOFED_KEYS = {"rank": 4}  # the release used model.rank, but a checkpoint keeps the rows that it selected
ADDED_PATCH_KEYS = {"colors": ["white", "black"], "position": "corner"}
ADDED_GGL_KEYS = {"layers": None, "relative": False, "refinement": {"steps": 0, "lr": 0.3}}
# Keys of release 0.1.0 that have lost their meaning, by `_target_`.
REMOVED_KEYS = {"fedbench.defenses.filters.settings.PoisonFilter": ("nats",)}


def migrate_config[T](config: T) -> T:
    """Return a copy of `config`, or of a part of one, with each `_target_` at its current location."""
    return _replace_targets(config, MOVED_TARGETS)


def omit_removed_keys(node: Any) -> Any:
    """Return a copy of the migrated config `node` without the settings that no longer exist, and warn of each."""
    if not isinstance(node, dict):
        return node
    removed = node.keys() & REMOVED_KEYS.get(str(node.get("_target_")), ())
    for key in removed:
        log.warning("The setting %s=%s no longer exists and is ignored. See CHANGELOG.md.", key, node[key])
    return {key: omit_removed_keys(child) for key, child in node.items() if key not in removed}


def compute_released_job_id(config: dict[str, Any]) -> str:
    """Return the ID under which release 0.1.0 stored the job of `config`."""
    released = _replace_targets(config, {new: old for old, new in MOVED_TARGETS.items()})
    attack, defenses = released.get("attack"), released.get("defense")
    _remove_added_keys(released.get("dataset"), ADDED_DATASET_KEYS)
    _remove_added_keys(attack, ADDED_POISONER_KEYS)
    if isinstance(attack, dict) and str(attack.get("_target_")).endswith(".Patch"):
        _remove_added_keys(attack, ADDED_PATCH_KEYS)
    if isinstance(attack, dict) and str(attack.get("_target_")).endswith(".Ggl"):
        _remove_added_keys(attack, ADDED_GGL_KEYS)
    if isinstance(defenses, dict):
        _remove_added_keys(defenses.get("protegofed"), ADDED_PROTEGOFED_KEYS)
    return compute_digest(select_result_inputs(released))


def migrate_checkpoints(directory: Path, config: dict[str, Any], input_stamp: str) -> None:
    """Move the checkpoints that release 0.1.0 stored for `config` and `input_stamp` to `directory`."""
    released_directory = directory.with_name(f"{compute_released_job_id(config)}-{input_stamp}")
    if directory.exists() or not released_directory.is_dir():
        return
    (released_directory / "attack").mkdir(exist_ok=True)
    for file in released_directory.glob("*.pt"):
        if not file.name.startswith("rounds."):
            file.rename(released_directory / "attack" / file.name)
    released_directory.rename(directory)


def _remove_added_keys(node: Any, added_keys: dict[str, Any]) -> None:
    for key, value in added_keys.items():
        if isinstance(node, dict) and key in node and node[key] == value:
            del node[key]


def _replace_targets(node: Any, replacements: dict[str, str]) -> Any:
    if not isinstance(node, dict):
        return node
    result = {key: _replace_targets(child, replacements) for key, child in node.items()}
    for old, new in replacements.items():
        target = str(result.get("_target_"))
        if target == old or (old.endswith(".") and target.startswith(old)):
            result["_target_"] = new + target.removeprefix(old)
    return result
