"""What a stored result can exclude, including a result that was written without a `scope`."""

from typing import Any

from fedbench.attacks.inversion.settings import FULL_BUDGET_STEPS
from fedbench.attacks.scope import BUILTIN_DEFENSE_PACKAGE, UNDECLARED, Scope
from fedbench.sweeps.runs import Run, get_target

INVERSION_TARGET = "fedbench.attacks.inversion.settings.Inversion"
SPEAKER_AUDIT_TARGET = "fedbench.attacks.speaker.settings.SpeakerAudit"
UPDATE_TRANSFORMS = frozenset({"Noise", "Clip", "Sparsify", "Quantize", "Soteria", "DifferentialPrivacy"})
UNVERIFIED = "the result does not record that the attack adapted to its defense"


def get_scope(run: Run) -> Scope:
    """Return the scope stored in the result of `run`, or else as much as its config establishes."""
    if "scope" not in run.outcome:
        return _infer_scope(run.config)
    stored = run.outcome["scope"]
    return Scope(stored["leak"], stored["limitation"]) if stored else UNDECLARED


def get_verdict(run: Run) -> str | None:
    """Return the verdict of `run`. A stored `no_leak_found` is valid only if its scope supports it."""
    verdict = run.outcome["verdict"]
    return "inconclusive" if verdict == "no_leak_found" and not get_scope(run).can_exclude_leak else verdict


def _infer_scope(config: dict[str, Any]) -> Scope:
    attack, stack = config.get("attack"), config.get("defense")
    targets = [get_target(defense) for defense in stack.values()] if isinstance(stack, dict) else []
    if get_target(attack) == SPEAKER_AUDIT_TARGET:
        return Scope("the membership of speakers")
    if get_target(attack) != INVERSION_TARGET:
        return UNDECLARED
    # In a stack, one transform can hide another from the attack's estimate.
    is_modeled = (
        all(target.startswith(BUILTIN_DEFENSE_PACKAGE) for target in targets)
        and sum(target.rpartition(".")[2] in UPDATE_TRANSFORMS for target in targets) <= 1
    )
    has_budget = config["attack"].get("steps", 0) >= FULL_BUDGET_STEPS
    return Scope("the recovery of images from an update", None if is_modeled and has_budget else UNVERIFIED)
