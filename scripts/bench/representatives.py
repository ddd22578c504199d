"""mGAN-AI's representatives for a round, against the same search with each client's gradient built by autograd."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.federations import build_federation
from bench.runner import time_in_process
from bench.table import Row, require_valid
from fedbench.attacks.base import Knowledge
from fedbench.attacks.mgan_ai import representatives
from fedbench.attacks.mgan_ai.config import SolverConfig
from fedbench.attacks.observed_update import ObservedUpdate
from fedbench.federation.hooks import Adversary
from fedbench.federation.messages import Observation
from fedbench.gradients.dense_gradient import MIN_RELATIVE_EIGENVALUE, DenseGradient
from fedbench.gradients.layer_capture import capture_calls
from fedbench.gradients.objectives import Objective

CLIENTS = 5
TOLERANCE, FINAL_TOLERANCE = 0.01, 1.1


class UpdateRecorder(Adversary):
    def watches(self, round: int) -> bool:
        return True

    def observe(self, observation: Observation) -> None:
        self.sightings = [ObservedUpdate(observation.weights, update) for update in observation.updates]


class BuiltGradient(Objective):
    """`DenseGradient`'s loss, as its description reads."""

    def __init__(
        self, model: nn.Module, layer: nn.Linear, target: Tensor, labels: Tensor, classes: int, span: float
    ) -> None:
        self.model, self.layer, self.labels, self.span = model, layer, labels, span
        self.left, values, self.right = torch.linalg.svd(target, full_matrices=False)
        floor = DenseGradient.DAMPING * values[: len(labels)].square().mean()
        self.shrink = 1 - (floor / (values.square() + floor)) ** 0.25
        self.on_the_left = (self.left * self.shrink) @ self.left.T
        self.target, self.rank = self._damped(target), round(DenseGradient.SPAN_RANK_FACTOR * len(labels))
        self.rank = min(
            self.rank, int((values.square() > MIN_RELATIVE_EIGENVALUE * values[0] ** 2).sum())
        )  # the rest is rounding
        self.offsets = target.new_zeros(len(labels), classes, requires_grad=True)

    def get_parameters(self) -> list[Tensor]:
        return [self.offsets]

    def __call__(self, images: Tensor) -> Tensor:
        with capture_calls(self.layer) as calls:
            loss = cross_entropy(self.model(images) + self.offsets, self.labels)
        (gradient,) = torch.autograd.grad(loss, self.layer.weight, create_graph=True)
        inputs = calls[0][0]
        inside = (inputs @ self.right[: self.rank].T).square().sum(1) / inputs.square().sum(1)
        return 1 - torch.cosine_similarity(self._damped(gradient), self.target, 0) + self.span * (1 - inside).mean()

    def _damped(self, matrix: Tensor) -> Tensor:
        matrix = matrix - self.on_the_left @ matrix
        return (matrix - (matrix @ self.right.T * self.shrink) @ self.right).flatten()


def compare_representatives(device: str) -> Iterator[Row]:
    for dataset in ("mnist_5k", "att"):
        federation, attack = build_federation(["attack=mgan_ai", f"dataset={dataset}", "seed=801"], device)
        federation.adversary = recorder = UpdateRecorder()
        federation.run_round()
        solver = attack.config.solver  # type: ignore[attr-defined]
        search = partial(_compute_losses, recorder.sightings[:CLIENTS], attack.knowledge, solver)
        baseline, candidate = time_in_process(
            patch.object(representatives, "DenseGradient", BuiltGradient)(search), search
        )
        baseline_losses, candidate_losses = baseline.outputs["result"], candidate.outputs["result"]
        difference = (candidate_losses[:, 0] / baseline_losses[:, 0] - 1).abs().max().item()
        require_valid(difference < TOLERANCE, f"the first losses differ by {difference:.0e}")
        require_valid(
            candidate_losses[:, -1].mean() < FINAL_TOLERANCE * baseline_losses[:, -1].mean(), "the search ends higher"
        )
        last = f"{baseline_losses[:, -1].mean():.2f} and {candidate_losses[:, -1].mean():.2f}"
        check, units = f"first losses {difference:.0e}; last {last}", (CLIENTS, CLIENTS)
        yield Row(f"A client's representatives, {dataset}", "its gradient built", baseline, candidate, check, units)


def _compute_losses(sightings: list[ObservedUpdate], knowledge: Knowledge, solver: SolverConfig) -> Tensor:
    torch.manual_seed(0)
    result = (
        representatives.find_representatives([seen], knowledge, solver, solver.steps_for_others) for seen in sightings
    )
    return torch.tensor([losses for _, losses in result])
