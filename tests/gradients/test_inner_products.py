"""Factored gradient distances, compared with those of gradients that autograd computes, one candidate at a time."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18

from fedbench.gradients.capturing_model import CapturingModel
from fedbench.gradients.inner_products import Clipping, TargetGradient
from fedbench.gradients.objectives import WholeGradient


class IrregularModel(nn.Module):
    """A layer that is called twice, a bare parameter, grouped and dilated convolutions, and in-place operations."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, (3, 5), padding="same", dilation=2)
        self.twice = nn.Conv2d(4, 4, 3, padding=1)
        self.grouped = nn.Conv2d(4, 4, 2, groups=2, stride=(2, 1))
        self.gain = nn.Parameter(torch.randn(4))
        self.tokens = nn.Linear(4, 6)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(6, 3)

    def forward(self, images):
        maps = self.first(images)
        maps.relu_()
        maps = self.grouped(self.twice(self.twice(maps).tanh()))
        return self.head(functional.gelu(self.tokens(maps.flatten(2).mT * self.gain)).mean(1))


def build_normalized_model():
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(6, 40, 3, 2, 1), nn.LeakyReLU(), nn.Conv2d(40, 40, 3, 1, 1, bias=False), nn.Flatten()),
        *(nn.BatchNorm1d(40), nn.Linear(40, 3)),
    )
    for layer in (model[1], model[8]):
        for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            nn.init.uniform_(values, 0.5, 1.5)
    return model


MODELS = {
    "irregular": (IrregularModel, 8, 2),
    "eval": (lambda: build_normalized_model().eval(), 8, 1),
    "train": (build_normalized_model, 8, 3),
    "large": (lambda: nn.Sequential(nn.Conv2d(3, 2, 30, 30), nn.Flatten(), nn.Linear(32, 3)), 120, 1),
    "resnet": (lambda: resnet18(num_classes=3).eval(), 32, 1),
}


def compute_gradient(model, images, labels):
    names, parameters = zip(*model.named_parameters(), strict=True)
    loss = functional.cross_entropy(model(images), labels)
    gradients = torch.autograd.grad(loss, parameters, create_graph=images.requires_grad, materialize_grads=True)
    return dict(zip(names, gradients, strict=True))


def compute_reference_distance(candidate, target, kind):
    candidate = {name: value * target.masks.get(name, 1) for name, value in candidate.items()}
    if clipping := target.clipping:
        total_norm = torch.stack([value.norm() for value in candidate.values()]).norm()
        candidate = {
            n: v / max((v.norm() if clipping.per_layer else total_norm) / clipping.bound, 1)
            for n, v in candidate.items()
        }
    candidate, observed = (
        torch.cat([v.flatten() for v in side.values()]).double() for side in (candidate, target.gradient)
    )
    return (
        (candidate - observed).square().sum()
        if kind == "squared"
        else 1 - torch.cosine_similarity(candidate, observed, 0)
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("kind", "masked", "clipping"),
    [("squared", False, Clipping(0.3, True)), ("squared", True, None), ("cosine", False, Clipping(0.5, False))],
)
def test_batched_distances_match_per_candidate_autograd(name, kind, masked, clipping):
    torch.manual_seed(0)
    build, size, count = MODELS[name]
    model, labels, batches = build(), torch.randint(3, [count]), torch.rand(21, count, 3, size, size)
    gradient = compute_gradient(model, batches[0], labels)
    masks = {name: torch.rand_like(value) < 0.3 for name, value in gradient.items() if masked}
    target = TargetGradient({name: value * masks.get(name, 1) for name, value in gradient.items()}, masks, clipping)
    objective = WholeGradient(CapturingModel(model, batches[0]), target, labels, kind)
    with torch.no_grad():
        actual = objective.compute_distances(batches[1:])[::9]
    expected = [
        compute_reference_distance(compute_gradient(model, batch, labels), target, kind) for batch in batches[1::9]
    ]
    torch.testing.assert_close(actual, torch.stack(expected), rtol=1e-4, atol=2e-6)

    if name != "resnet":
        images = batches[1].requires_grad_()
        (actual_gradient,) = torch.autograd.grad(objective(images), images)
        (expected_gradient,) = torch.autograd.grad(
            compute_reference_distance(compute_gradient(model, images, labels), target, kind), images
        )
        assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
