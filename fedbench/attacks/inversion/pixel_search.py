"""The published attacks that optimize pixels directly: DLG, iDLG, Inverting Gradients and GradInversion."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.attacks.inversion.case import Case, Recovery
from fedbench.attacks.inversion.labels import infer_labels_by_row_sum
from fedbench.gradients.inner_products import Distance
from fedbench.gradients.objectives import WholeGradient, compute_total_variation
from fedbench.gradients.optimizers import Solution
from fedbench.tasks.classification import LabelledImages


@dataclass(frozen=True, kw_only=True)
class PixelSolver:
    """Optimizes images, normalized to [-1, 1] as in the papers, from random initializations.

    Attributes:
        minimize: An optimization loop that takes the loss, the initial images and `extra_parameters`.
        optimizer_name: `adam` or `lbfgs`, whichever `minimize` runs.
        distance: The distance between gradients.
        optimizes_labels: Whether the labels are optimized with the images, rather than inferred.
        restarts: The number of initializations. The result with the lowest loss is kept.
        tv_weight: The weight of the total variation.
        norm_weight: The weight of the images' L2 norm.
    """

    minimize: Callable[..., Solution]
    optimizer_name: str
    distance: Distance
    optimizes_labels: bool
    restarts: int
    tv_weight: float
    norm_weight: float

    def __call__(self, case: Case) -> Recovery:
        # Adam is elementwise, so restarts with the same labels can share each pass.
        parallel_count = self.restarts if self.optimizer_name == "adam" and not self.optimizes_labels else 1
        trials = [self._run_restarts(case, parallel_count) for _ in range(self.restarts // parallel_count)]
        return min(trials, key=lambda trial: trial[0])[1]

    def _run_restarts(self, case: Case, count: int) -> tuple[float, Recovery]:
        device, labels = case.knowledge.fabric.device, infer_labels_by_row_sum(case)
        if self.optimizes_labels:
            labels = torch.randn(case.count, len(case.mean_prediction), device=device, requires_grad=True)
        objective = WholeGradient(case.model, case.target, labels, self.distance)

        def compute_losses(batches: Tensor) -> Tensor:
            penalties = [self._compute_penalty(batch) for batch in batches]
            return objective.compute_distances((batches + 1) / 2) + torch.stack(penalties)

        start = torch.randn(count, case.count, *case.knowledge.shape, device=device)
        solutions, history = self.minimize(
            lambda batches: compute_losses(batches).sum(), start, extra_parameters=objective.get_parameters()
        )
        with torch.no_grad():
            best_loss, best = compute_losses(solutions).nan_to_num(torch.inf).min(0)
        data = LabelledImages((solutions[best].clamp(-1, 1) + 1) / 2, labels.argmax(1) if labels.ndim > 1 else labels)
        return best_loss.item(), Recovery(data, f"pixel search by {self.optimizer_name}", {"matching loss": history})

    def _compute_penalty(self, images: Tensor) -> Tensor:
        return self.tv_weight * compute_total_variation(images, 0.5) + self.norm_weight * images.norm()
