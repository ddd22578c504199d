"""Write example captures of clients that train on CelebA's test faces. It needs CelebA in FEDBENCH_DATA.

Attack those in DIRECTORY/small_cnn with model.factory=scripts/example_captures.py:SmallNet, and those in
DIRECTORY/resnet with model.factory=scripts/example_captures.py:build_resnet. Each has its ground truth in truth/.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, max_pool2d, relu
from torchvision.models import resnet18
from torchvision.utils import save_image

from fedbench._internal.random_streams import Streams
from fedbench.captures import write_capture
from fedbench.config import build_experiment, compose
from fedbench.federation.hooks import Deployment
from fedbench.federation.messages import Update
from fedbench.federation.settings import TrainingConfig
from fedbench.models.normalization import NormalizedModel
from fedbench.tasks.classification import LabelledImages

LEARNING_RATE = 0.1


class SmallNet(nn.Module):
    """No setting of the attack was tuned on this network."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 20, 5), nn.Conv2d(20, 50, 3)
        self.fc1, self.fc2 = nn.Linear(50 * 6 * 6, 100), nn.Linear(100, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = max_pool2d(relu(self.conv1(images)), 2)
        features = max_pool2d(relu(self.conv2(features)), 2)
        return self.fc2(relu(self.fc1(features.view(len(features), -1))))


def build_resnet() -> nn.Module:
    return resnet18(num_classes=2)


@dataclass(frozen=True)
class Example:
    """One SGD step of the client `client_index` on images with these `labels`, followed by the `defense` option."""

    factory: Callable[[], nn.Module]
    labels: tuple[int, ...]
    client_index: int
    defense: str = "none"


EXAMPLES = {
    **{f"small_cnn/one_image_{index}": Example(SmallNet, (index % 2,), index) for index in (1, 2, 3)},
    **{f"small_cnn/five_images_{index}": Example(SmallNet, (0, 0, 1, 1, index % 2), index) for index in (1, 2, 3)},
    **{
        f"resnet/{defense}": Example(build_resnet, (index % 2,), index, defense)
        for index, defense in enumerate(("clip", "soteria", "sparsify", "noise"))
    },
}


def write_example(example: Example, directory: Path, seed: int) -> None:
    """Write the capture of `example` to `directory`. `seed` fixes the partition, the weights and the noise."""
    experiment = build_experiment(compose(["dataset=celeba", "fl=single_step", f"defense={example.defense}"]))
    population = experiment.dataset(len(EXAMPLES), experiment.folders, np.random.default_rng(seed))
    client_data = population.clients[example.client_index]
    data = LabelledImages.join(
        [client_data[client_data.labels == label][: example.labels.count(label)] for label in set(example.labels)]
    )
    with Streams(seed).torch(example.client_index):
        network = example.factory().eval()
        model = NormalizedModel(network, [0.5], [0.5])
        cross_entropy(model(data.images), data.labels).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
        update = Update({name: -LEARNING_RATE * gradient for name, gradient in gradients.items()}, {}, len(data))
        for build_defense in experiment.defenses:
            deployment = Deployment(population.task, TrainingConfig(rounds=1, lr=LEARNING_RATE), 0, Streams(seed))
            update = build_defense(deployment).transform(update, model, data)
    trained = copy.deepcopy(network)
    for name, parameter in trained.named_parameters():
        parameter.detach().add_(update.delta[f"network.{name}"])

    local: dict[str, Any] = {"samples": len(data), "lr": LEARNING_RATE, "mode": "eval"}
    write_capture(directory, network, after=trained, shape=population.shape, mean=0.5, std=0.5, overwrite=True, **local)
    (directory / "truth").mkdir(exist_ok=True)
    for index, image in enumerate(data.images):
        save_image(image, directory / f"truth/{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=301)
    options = parser.parse_args()
    for name, example in EXAMPLES.items():
        write_example(example, options.directory / name, options.seed)


if __name__ == "__main__":
    main()
