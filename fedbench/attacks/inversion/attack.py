"""What all gradient inversion attacks share: the choice of updates, the control, checkpoints and findings."""

import logging
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedbench._internal.checkpoints import NO_CHECKPOINTS
from fedbench._internal.progress import track_progress
from fedbench.attacks.base import Attack, Knowledge
from fedbench.attacks.controls import compute_class_mean_images
from fedbench.attacks.findings import Failure, Findings, Inversions, Inverted
from fedbench.attacks.inversion.case import Case, Recovery, Solver
from fedbench.attacks.inversion.surrogate_update import build_surrogate_update
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.attacks.scope import (
    DefenseDescription,
    Scope,
    declare_baseline,
    find_unmodeled_defense,
    is_declared_strongest,
)
from fedbench.errors import UserError
from fedbench.federation.hooks import UpdateMechanism
from fedbench.federation.messages import Observation
from fedbench.tasks.classification import LabelledImages

MODELED_MECHANISMS: tuple[UpdateMechanism, ...] = ("gaussian_noise", "clipping", "pruning", "quantization", "averaging")
CHECKPOINT_KEYS = {"defense": "defence", "run_on_surrogate": "rehearse"}  # where they differ from the field names

log = logging.getLogger(__name__)


class InversionMethod(Protocol):
    """What `InversionAttack` needs from a method. `Inverting` implements it and documents each member."""

    round: int
    victims: int | None
    max_images: int

    def solver(self, knowledge: Knowledge) -> Solver: ...

    def get_full_budget(self) -> Self: ...


class InversionAttack(Attack):
    """Inverts each update of one round.

    Args:
        knowledge: What the attacker knows before training.
        settings: Which updates to invert, and the solver to use.
    """

    takes_captures = True

    def __init__(self, knowledge: Knowledge, settings: InversionMethod) -> None:
        if settings.round > knowledge.recipe.rounds:
            raise UserError(f"attack.round={settings.round}, but there are only {knowledge.recipe.rounds} rounds.")
        super().__init__(knowledge)
        knowledge.require_plain_sgd()
        self.settings = settings
        self.observed_updates: list[ObservedUpdate] = []

    def declare_scope(self, defenses: Sequence[DefenseDescription]) -> Scope:
        if not is_declared_strongest(self.settings):
            return declare_baseline("inversion")
        leak = f"the recovery of images from an update of round {self.settings.round} by a passive server"
        return Scope(leak, find_unmodeled_defense(defenses, MODELED_MECHANISMS))

    def watches(self, round: int) -> bool:
        return round == self.settings.round - 1

    def observe(self, observation: Observation) -> None:
        earlier = self.observed_updates[: observation.first_index]  # from other routes of the round
        latest = [ObservedUpdate(observation.weights, update) for update in observation.updates]
        self.observed_updates = (earlier + latest)[: self.settings.victims]

    def state_dict(self) -> dict[str, Any]:
        return {"sightings": [observed.pack() for observed in self.observed_updates]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.observed_updates = [ObservedUpdate.unpack(packed) for packed in state["sightings"]]

    @cached_property
    def solver(self) -> Solver:
        """The method's solver, built on first use."""
        with self.knowledge.streams.torch("solver"):
            return self.settings.solver(self.knowledge)

    def conclude(self, model: nn.Module) -> Findings:
        if not self.observed_updates:
            return Failure(f"no update arrived in round {self.settings.round}")
        return self._invert_all()

    def _invert_all(self) -> Inversions[Case]:
        checkpoint = self.knowledge.checkpoints.of("inversions", self.knowledge.fabric.device)
        saved = (checkpoint and checkpoint.load()) or {}
        results = {int(index): self._unpack(packed, int(index)) for index, packed in saved.items()}
        for index in track_progress(range(len(results), len(self.observed_updates)), "updates"):
            results[index] = inverted = self._invert(self.solver, self.observed_updates[index], index)
            log.info("Update %d: %s; %s, %.1f s", index + 1, inverted.defense, inverted.method, inverted.seconds)
            if checkpoint and checkpoint.due:
                checkpoint.save({str(key): self._pack(result) for key, result in results.items()})
        rerun = None if self.settings.get_full_budget() == self.settings else self._rerun_with_full_budget
        return Inversions(self.settings.round - 1, results, self._get_case(0).compute_features, self._get_case, rerun)

    def _get_case(self, index: int) -> Case:
        with self.knowledge.streams.torch("update", index):
            return Case(self.observed_updates[index], self.knowledge, self.settings.max_images)

    def _rerun_with_full_budget(self) -> Inversions[Case]:
        log.info("No leak was found with a reduced search budget. Repeating the attack with the full budget")
        attack = type(self)(replace(self.knowledge, checkpoints=NO_CHECKPOINTS), self.settings.get_full_budget())
        attack.observed_updates = self.observed_updates
        return attack._invert_all()

    def _pack(self, inverted: Inverted) -> dict[str, Any]:
        values = vars(inverted) | {"data": vars(inverted.data), "run_on_surrogate": None}
        return {CHECKPOINT_KEYS.get(name, name): value for name, value in values.items()}

    def _unpack(self, packed: dict[str, Any], index: int) -> Inverted:
        values = {field.name: packed[CHECKPOINT_KEYS.get(field.name, field.name)] for field in fields(Inverted)}
        values["data"] = LabelledImages(**packed["data"])
        values["run_on_surrogate"] = partial(self._run_on_surrogate, self.observed_updates[index], index)
        return Inverted(**values)

    def _invert(self, solver: Solver, observed: ObservedUpdate, index: int) -> Inverted:
        start_time = time.perf_counter()
        # Only the math attention kernel has a second derivative.
        with self.knowledge.streams.torch("update", index), sdpa_kernel(SDPBackend.MATH):
            case = Case(observed, self.knowledge, self.settings.max_images)
            recovery = solver(case) if case.is_usable else self._build_failure(case, "the update is empty")
            if not recovery.data.images.isfinite().all():
                recovery = self._build_failure(case, "the search diverged")
            seconds = time.perf_counter() - start_time
            control = compute_class_mean_images(recovery.data.labels, self.knowledge.public)
            return Inverted(
                data=recovery.data,
                samples=observed.update.samples,
                control=control.images,
                mismatch=case.mismatch(recovery.data, recovery.orders).item(),
                control_mismatch=case.mismatch(control, recovery.orders).item(),
                method=recovery.method,
                failed=recovery.failed,
                defense=case.defense.describe(case.gradient) if case.is_usable else "nothing",
                seconds=seconds,
                curves=recovery.curves,
                run_on_surrogate=partial(self._run_on_surrogate, observed, index),
            )

    def _build_failure(self, case: Case, reason: str) -> Recovery:
        """A failed trial stays in the result, with the images and therefore the score of its control."""
        labels = case.mean_prediction.argmax().repeat(case.count)
        return Recovery(compute_class_mean_images(labels, self.knowledge.public), reason, failed=True)

    def _run_on_surrogate(self, observed: ObservedUpdate, index: int, data: LabelledImages, defended: bool) -> Inverted:
        with self.knowledge.streams.torch("twin", index):
            case = Case(observed, self.knowledge, self.settings.max_images)
            surrogate = build_surrogate_update(case, data.to(self.knowledge.fabric.device), defended=defended)
        return self._invert(self.solver, surrogate, index)
