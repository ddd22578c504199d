"""Inverting an update of several local steps, which depends on which images shared a batch."""

from collections.abc import Sequence
from itertools import combinations, islice

import torch
from torch import Tensor

from fedbench._internal.interception import override_operations
from fedbench.attacks.inversion.case import Case
from fedbench.attacks.inversion.constraints import ActivationConstraint
from fedbench.attacks.inversion.guided_search import GuidedSearch
from fedbench.attacks.inversion.image_prior import ImageParameterization
from fedbench.gradients.capturing_model import Gradients
from fedbench.tasks.classification import LabelledImages

MAX_REPLAYED_STEPS = 600  # the budget for finding the batch order


class UnrolledSearch(GuidedSearch):
    """A `GuidedSearch` that differentiates through every local step, with the image order `orders` in each epoch."""

    def __init__(
        self,
        case: Case,
        candidate: ImageParameterization,
        labels: Tensor,
        constraints: Sequence[ActivationConstraint],
        orders: Tensor | None,
    ) -> None:
        self.orders = orders
        super().__init__(case, candidate, labels, constraints)

    def _compute_gradients(self, images: Tensor, softness: float) -> Gradients:
        with override_operations(self.gates.start_pass(softness)):
            gradient = self.case.replay_training(LabelledImages(images, self.labels), self.orders)
        scale = self.errors.scale * len(images)
        return {name: scale * value[None] for name, value in gradient.items() if name in self.names}


def find_epoch_orders(case: Case, data: LabelledImages) -> Tensor | None:
    """Return the order of `data` in each epoch that best explains `case`, by greedy swaps. None for a single batch."""
    recipe, batch_size = case.recipe, case.recipe.batch_size or len(data)
    if batch_size >= len(data):
        return None
    orders = torch.arange(len(data)).repeat(recipe.local_epochs, 1)
    epochs = [slice(None), *(slice(epoch, epoch + 1) for epoch in range(len(orders)) if recipe.shuffle)]
    pairs = [[i, j] for i, j in combinations(range(len(data)), 2) if i // batch_size != j // batch_size]
    swaps = [(epoch, pair) for epoch in epochs for pair in pairs]
    best_mismatch = case.mismatch(data, orders)
    for epoch, pair in islice(swaps * 2, MAX_REPLAYED_STEPS // case.step_count):
        swapped = orders.clone()
        swapped[epoch, pair] = orders[epoch, pair[::-1]]
        if (mismatch := case.mismatch(data, swapped)) < best_mismatch:
            orders, best_mismatch = swapped, mismatch
    return orders
