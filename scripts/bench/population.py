"""Scoring one GGL generation on ResNet-18, against one candidate at a time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18

from bench.runner import time_in_process
from bench.table import Row, require_valid
from fedbench.gradients.capturing_model import CapturingModel
from fedbench.gradients.inner_products import TargetGradient
from fedbench.gradients.objectives import WholeGradient

GENERATIONS = [(32, 50, False), (32, 50, True), (64, 50, False), (112, 12, False), (224, 6, False)]
TOLERANCE = 1e-2


def compare_generations(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    for size, count, sparsified in GENERATIONS:
        model = resnet18(num_classes=2).eval().to(device)
        truth, *rest = torch.rand(1 + count, 1, 3, size, size, device=device)
        candidates, label = torch.stack(rest), torch.tensor([1], device=device)
        observed = dict(zip(dict(model.named_parameters()), _compute_gradient(model, truth, label), strict=True))
        masks = {name: torch.rand_like(value) < 0.1 for name, value in observed.items() if sparsified}
        target = TargetGradient({name: value * masks.get(name, 1) for name, value in observed.items()}, masks)
        objective = WholeGradient(CapturingModel(model, truth), target, label, "squared")
        with torch.no_grad():
            variants = (
                partial(_compute_sequentially, model, target, candidates, label),
                partial(objective.compute_distances, candidates),
            )
            baseline, candidate = time_in_process(*variants)
        difference = (candidate.outputs["result"] / baseline.outputs["result"] - 1).abs().max().item()
        require_valid(difference < TOLERANCE, f"the losses differ by {difference:.0e}")
        name = f"A generation of {count}, {size} px{', sparsified' * sparsified}"
        yield Row(name, "one candidate at a time", baseline, candidate, f"losses {difference:.0e}")


def _compute_gradient(model: nn.Module, images: Tensor, label: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        return torch.autograd.grad(cross_entropy(model(images), label), list(model.parameters()))


def _compute_sequentially(model: nn.Module, target: TargetGradient, candidates: Tensor, label: Tensor) -> Tensor:
    def distance(images: Tensor) -> Tensor:
        errors = []
        for name, gradient in zip(target.names, _compute_gradient(model, images, label), strict=True):
            gradient = gradient.mul_(target.masks[name]) if target.masks else gradient
            errors.append(gradient.sub_(target.gradient[name]).square_().sum())
        return torch.stack(errors).sum()

    return torch.stack([distance(images) for images in candidates])
