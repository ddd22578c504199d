"""Training a federation once for every run that needs it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fedbench._internal.cache import compute_code_digest, compute_fingerprint, lock_entry
from fedbench._internal.checkpoints import Checkpoint
from fedbench._internal.inputs import stamp_named_files
from fedbench._internal.user_code import is_built_in, names_user_code
from fedbench.federation.hooks import Adversary
from fedbench.federation.rounds import Federation
from fedbench.settings import Settings

CHECKPOINT_SECONDS = 30.0

log = logging.getLogger(__name__)


def train_once(
    federation: Federation,
    cache: Path,
    label: str = "rounds",
    seconds: float = CHECKPOINT_SECONDS,
    job_checkpoint: Checkpoint | None = None,
) -> Federation:
    """Train an untrained federation, or restore it from the cache.

    No key can cover what a user's code does, so a federation that runs any, or that has its own
    `Scenario.algorithm`, is never cached.

    Args:
        federation: The untrained federation.
        cache: The cache directory.
        label: The name of the progress bar.
        seconds: The interval between saves of the unfinished cache entry.
        job_checkpoint: Where a federation that is not cached saves its progress.
    """
    if not _is_cacheable(federation):
        return federation.train(label, job_checkpoint, keep=True)
    entry = Checkpoint(cache / "federations" / f"{_compute_key(federation)}.pt", seconds)
    if (state := entry.load()) and state["counters"]["round"] == federation.recipe.rounds:
        federation.load_state_dict(state)
        log.info("Restored %d of %d rounds: %s", federation.round, federation.recipe.rounds, label)
        return federation
    with lock_entry(entry.path) as is_writable:
        return federation.train(label, entry if is_writable else job_checkpoint, keep=True)


def describe_model_builder(build_model: Callable[..., Any]) -> list[object] | None:
    """Return the part of a cache key that covers `build_model`, or None if it is not a shipped `model` option."""
    if not (isinstance(build_model, partial) and isinstance(option := build_model.func, Settings)):
        return None
    if not is_built_in(option) or names_user_code(values := option.model_dump()):
        return None
    return [option, build_model.args, build_model.keywords, stamp_named_files(values)]


def _is_cacheable(federation: Federation) -> bool:
    scenario, adversary = federation.scenario, federation.adversary
    is_passive = not adversary.controls and all(
        getattr(type(adversary), hook) is getattr(Adversary, hook) for hook in ("route", "watches")
    )
    parts = [federation, scenario.task, scenario.recipe, *scenario.clients, *scenario.defenses]
    is_shipped = scenario.algorithm is None and all(map(is_built_in, parts))
    return is_passive and is_shipped and describe_model_builder(scenario.build_model) is not None


def _compute_key(federation: Federation) -> str:
    scenario, model = federation.scenario, federation.model
    data = [scenario.clients, scenario.test]
    settings = [scenario.task, scenario.recipe, scenario.streams, scenario.defenses, scenario.protected]
    settings += [scenario.arithmetic, federation.secret_streams, describe_model_builder(scenario.build_model)]
    trainable_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    weights = [repr(model), model.state_dict(), trainable_names, next(model.parameters()).device.type]
    return compute_fingerprint([compute_code_digest(), data, settings, weights])
