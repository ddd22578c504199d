"""`attack=inversion`: try analytic inversion, then searches, and keep the result that best explains the update."""

from collections.abc import Iterator

from fedbench.attacks.base import Knowledge
from fedbench.attacks.controls import compute_class_mean_images
from fedbench.attacks.inversion.analytic_inversion import solve_activations
from fedbench.attacks.inversion.case import Case, Recovery
from fedbench.attacks.inversion.constraints import (
    ActivationConstraint,
    find_batch_norm_constraints,
    find_patch_constraints,
    fit_constraints,
)
from fedbench.attacks.inversion.guided_search import GuidedSearch
from fedbench.attacks.inversion.image_prior import GaussianImagePrior, ImageParameterization
from fedbench.attacks.inversion.labels import estimate_error_scale, get_exact_errors, infer_labels
from fedbench.attacks.inversion.local_steps import UnrolledSearch, find_epoch_orders
from fedbench.tasks.classification import LabelledImages

TIGHT_TOLERANCE, LOOSE_TOLERANCE = 0.01, 0.1  # mismatches below which the remaining methods are skipped
MAX_ANALYTIC_PASSES = 3
MIN_UNROLLED_STEPS = 20
MAX_STEP_FACTOR = 4  # a batch gets `steps` for each of up to this many images


class Portfolio:
    """A solver that tries several methods in order of cost.

    Args:
        knowledge: Supplies the public images to which the prior is fitted.
        steps: The number of search steps per image.
    """

    def __init__(self, knowledge: Knowledge, steps: int) -> None:
        self.prior, self.steps = GaussianImagePrior(knowledge.public.images), steps

    def __call__(self, case: Case) -> Recovery:
        attempts = []
        for recovery, tolerance in self._iter_attempts(case):
            mismatch = case.mismatch(recovery.data, recovery.orders).item()
            attempts.append((mismatch, recovery))
            if mismatch < tolerance:
                break
        return min(attempts, key=lambda attempt: attempt[0])[1]

    def _iter_attempts(self, case: Case) -> Iterator[tuple[Recovery, float]]:
        """Yield each method's result, and the mismatch below which the later methods are skipped."""
        labels, batch_norm = infer_labels(case), find_batch_norm_constraints(case)
        centers = compute_class_mean_images(labels, case.knowledge.public).images
        candidate = ImageParameterization(self.prior, centers)
        for constraints, method in _iter_analytic_solutions(case, candidate):
            fit_constraints(case, candidate, constraints + batch_norm, self.steps)
            is_determined = sum(constraint.values.numel() for constraint in constraints) >= centers.numel()
            data = LabelledImages(candidate.get_images(), labels)
            yield Recovery(data, method), TIGHT_TOLERANCE if is_determined else 0

        steps, known_scale = self.steps * min(case.count, MAX_STEP_FACTOR), estimate_error_scale(case, labels)
        for scale in [known_scale, None] if known_scale else [None]:
            # An image fitted to too few constraints is a poor initialization, so each search starts anew.
            candidate = ImageParameterization(self.prior, centers)
            curves = {"unexplained share": GuidedSearch(case, candidate, labels, batch_norm, scale).run(steps)}
            data = LabelledImages(candidate.get_images(), labels)
            orders = find_epoch_orders(case, data)
            yield Recovery(data, "guided search", curves, orders=orders), LOOSE_TOLERANCE if scale else TIGHT_TOLERANCE

        if case.step_count > 1 and (unrolled_steps := steps // case.step_count) >= MIN_UNROLLED_STEPS:
            search = UnrolledSearch(case, candidate, labels, batch_norm, orders)
            curves = curves | {"unexplained share, replayed": search.run(unrolled_steps, initial_progress=0.5)}
            data = LabelledImages(candidate.get_images(), labels)
            yield Recovery(data, "search through the local steps", curves, orders=orders), TIGHT_TOLERANCE


def _iter_analytic_solutions(
    case: Case, candidate: ImageParameterization
) -> Iterator[tuple[list[ActivationConstraint], str]]:
    """A better `candidate` has more gates right, so each pass may solve more layers than the previous one."""
    if constraints := find_patch_constraints(case):
        yield constraints, "patches solved"
    elif (errors := get_exact_errors(case)) is not None:
        solved_count = 0
        for _ in range(MAX_ANALYTIC_PASSES):
            constraints = solve_activations(case, candidate.get_images(), errors)
            if len(constraints) <= solved_count:
                return
            solved_count = len(constraints)
            # The earliest activations are the most informative, but one unclipped layer must fix the scale.
            is_unclipped = [constraint.weight_name not in case.defense.maybe_clipped for constraint in constraints]
            used_count = is_unclipped.index(True) + 1 if any(is_unclipped) else 1
            yield constraints[:used_count], f"{solved_count} layers solved"
