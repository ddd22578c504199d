"""The fused executor against autograd, on federations other than the headline ones."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional

from bench.federations import build_federation, flatten_weights
from bench.runner import time_in_process
from bench.table import Row, require_valid
from fedbench.federation.rounds import Federation

DIGITS = "dataset=mnist_5k_iid fl.batch_size=10 fl.lr=0.02"
FACES = "dataset=celeba fl.clients=4 dataset.samples_per_client=16 dataset.public_samples=8 dataset.test_samples=8"
CASES = {
    "The default run's": "",
    "Uneven clients, mlp": f"{DIGITS} model=mlp dataset.partition=dirichlet fl.clients=30",
    "Uneven clients, small_cnn": f"{DIGITS} model=small_cnn dataset.partition=dirichlet",
    "Momentum, mlp": f"{DIGITS} model=mlp fl.momentum=0.9",
    "AdamW, small_cnn": f"{DIGITS} model=small_cnn fl.optimizer=adamw fl.lr=0.001",
    "Batches of one": f"{DIGITS} model=small_cnn fl.batch_size=1 dataset.samples_per_client=20",
    "One batch of 300": f"{DIGITS} model=small_cnn fl.batch_size=null dataset.samples_per_client=300 fl.clients=3",
    "Clipped updates": f"{DIGITS} model=mlp defense=clip fl.clients=30 dataset.samples_per_client=20",
    "BatchNorm": f"{DIGITS} model=small_cnn model.batch_norm=true",
    "Wide convolutions": f"{DIGITS} model=small_cnn model.channels=[64,128] fl.clients=2",
    "A user's model": f"{DIGITS} model=custom model.factory={Path(__file__)}:CustomModel",
    "AT&T at 64 px, mgan_cnn_deep": "dataset=att model=mgan_cnn_deep",
    "32 px, small_cnn": f"{FACES} model=small_cnn fl.batch_size=8",
    "32 px, mgan_cnn": f"{FACES} fl.batch_size=16",
    "32 px, lenet": f"{FACES} model=lenet fl.batch_size=4 fl.lr=0.001",
    "64 px, small_cnn": f"{FACES} dataset.size=64 model=small_cnn fl.batch_size=8",
    "64 px, lenet": f"{FACES} dataset.size=64 model=lenet fl.batch_size=8 fl.lr=0.001",
    "224 px, small_cnn": f"{FACES} dataset.size=224 model=small_cnn fl.batch_size=4 fl.lr=0.0001",
    "224 px, mgan_cnn": f"{FACES} dataset.size=224 fl.batch_size=4 fl.lr=0.001",
}
TOLERANCE = 0.005  # of the round's change: over many steps, rounding moves some ReLUs


class CustomModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.hidden, self.head = nn.Linear(400, 120), nn.Linear(120, 10)

    def forward(self, images: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.first(images).relu(), 2)
        maps = functional.max_pool2d(self.second(maps).relu(), 2)
        return self.head(self.hidden(maps.view(len(maps), -1)).relu())


def compare_with_autograd(device: str) -> Iterator[Row]:
    for name, case in CASES.items():
        overrides = ["attack=none", "fl.rounds=99", "fl.eval_every=null", *case.split()]
        slow, fast = (build_federation([*overrides, f"fl.fused={fused}"], device)[0] for fused in (False, True))
        start = flatten_weights(fast)
        baseline, candidate = time_in_process(partial(_run_round, slow), partial(_run_round, fast), repetitions=5)
        change = candidate.outputs["result"] - start
        difference = ((baseline.outputs["result"] - start - change).norm() / change.norm()).item()
        require_valid(difference < TOLERANCE, f"{name}: the weights differ by {difference:.0e} of their change")
        yield Row(name, "fl.fused=false", baseline, candidate, f"weights {difference:.0e}")


def _run_round(federation: Federation) -> Tensor | None:
    federation.run_round()
    return flatten_weights(federation) if federation.round == 1 else None
