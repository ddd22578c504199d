"""Evaluation classifiers: small networks, trained on real images, that classify generated ones."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.special import entr

from fedbench._internal.cache import load_or_compute
from fedbench._internal.progress import track_progress
from fedbench.data.population import Trait
from fedbench.evaluation.scorecard import GroundTruth
from fedbench.tasks.classification import LabelledImages, predict_logits

STEP_COUNT, BATCH_SIZE, NEGATIVE_COUNT = 600, 32, 4
SHAPE_SIZE = 28
FULL_REGION = (0.0, 1.0, 0.0, 1.0)
SOURCE = Path(__file__).read_bytes()  # read on import, as the file may be edited while this code runs


class HighPassFilter(nn.Module):
    """Removes shading and contrast, by which a classifier trained on few people would identify them."""

    def forward(self, images: Tensor) -> Tensor:
        detail = images - functional.avg_pool2d(images, 5, 1, 2, count_include_pad=False)
        return detail / (detail.std((1, 2, 3), correction=int(detail[0].numel() > 1), keepdim=True) + 0.01)


class EvaluationClassifier(nn.Module):
    """A small convolutional classifier.

    Args:
        channels: The number of image channels.
        classes: The number of classes.
        region: The part of an image that it classifies: top, bottom, left and right, as fractions.
        is_texture: Whether the classes differ in local detail and not in shape.
    """

    def __init__(self, channels: int, classes: int, region: tuple[float, ...], is_texture: bool) -> None:
        super().__init__()
        self.region = region
        # A texture needs every pixel and no position; a shape needs the opposite.
        self.layers = nn.Sequential(HighPassFilter() if is_texture else nn.AdaptiveAvgPool2d(SHAPE_SIZE))
        grid = 1 if is_texture else 4
        for inputs, outputs, stride in ((channels, 8, 1), (8, 16, 2), (16, 32, 2), (32, 32, 1)):
            self.layers.extend([nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.layers.extend([nn.AdaptiveAvgPool2d(grid), nn.Flatten(), nn.Linear(32 * grid**2, classes)])
        self.layers.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        sides = (images.shape[2], images.shape[2], images.shape[3], images.shape[3])
        top, bottom, left, right = (round(edge * side) for edge, side in zip(self.region, sides, strict=True))
        # In a tiny image the region may round to no pixel, and is then given one.
        top, left = min(top, sides[0] - 1), min(left, sides[2] - 1)
        return self.layers(images[..., top : max(bottom, top + 1), left : max(right, left + 1)])


def train_trait_classifier(trait: Trait, ground_truth: GroundTruth) -> EvaluationClassifier:
    """Return a detector of `trait`, seeded by `ground_truth`. Noise is a negative, so a failed attack scores low."""
    return _load_or_train(
        trait.train, 2, ground_truth, trait.region, is_texture=trait.is_texture, negative_count=NEGATIVE_COUNT
    )


def train_label_classifier(ground_truth: GroundTruth) -> EvaluationClassifier:
    """Return a classifier of all real images in `ground_truth`, for the inception score."""
    population = ground_truth.population
    data = LabelledImages.join([*population.clients, population.public])
    return _load_or_train(data, population.classes, ground_truth, FULL_REGION, is_texture=False, negative_count=0)


def compute_inception_score(classifier: EvaluationClassifier, images: Tensor) -> float:
    """Return the inception score of `images` under `classifier`: from 1 to the number of classes that they show."""
    probabilities = predict_logits(classifier, images).double().softmax(1)
    return (entr(probabilities.mean(0)).sum() - entr(probabilities).sum(1).mean()).exp().item()


def detect_trait(classifier: EvaluationClassifier, images: Tensor) -> Tensor:
    """Return a mask of the `images` in which `classifier` detects its trait."""
    return predict_logits(classifier, images).argmax(1) == 1


def _load_or_train(
    data: LabelledImages,
    classes: int,
    ground_truth: GroundTruth,
    region: tuple[float, ...],
    *,
    is_texture: bool,
    negative_count: int,
) -> EvaluationClassifier:
    streams = ground_truth.streams.child("judge")
    with streams.torch():
        classifier = EvaluationClassifier(data.images.shape[1], classes, region, is_texture)
        settings = (SOURCE, STEP_COUNT, BATCH_SIZE, SHAPE_SIZE, classes, region, is_texture, negative_count)
        initial_state = (torch.get_rng_state(), *classifier.state_dict().values())
        # On the CPU, where pooling's gradient is deterministic; the network is tiny.
        state = load_or_compute(
            ground_truth.cache / "judges",
            [*settings, *initial_state, *_get_precision_settings(), data.images, data.labels],
            lambda: _train_classifier(classifier, data, mirror=is_texture, negative_count=negative_count),
        )
    classifier.load_state_dict(state)
    return classifier


def _get_precision_settings() -> tuple[object, ...]:
    """Return what changes the rounding of training on a CPU, and so the trained weights."""
    return (
        torch.get_num_threads(),
        torch.backends.cpu.get_cpu_capability(),
        torch.backends.mkldnn.enabled,
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.mkldnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


def _train_classifier(
    classifier: EvaluationClassifier, data: LabelledImages, *, mirror: bool, negative_count: int
) -> dict[str, Tensor]:
    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEP_COUNT)
    weights = 1 / data.labels.bincount()[data.labels]
    for _ in track_progress(range(STEP_COUNT), "evaluation classifier"):
        batch = data[torch.multinomial(weights, BATCH_SIZE, replacement=True)]
        images = torch.cat([_augment_images(batch.images, mirror), _generate_negatives(batch.images[:negative_count])])
        labels = functional.pad(batch.labels, (0, negative_count))
        optimizer.zero_grad()
        functional.cross_entropy(classifier(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    return classifier.state_dict()


def _augment_images(images: Tensor, mirror: bool) -> Tensor:
    """Apply small changes of pose, sharpness, brightness and noise, like a generator's artifacts."""
    count = len(images)

    def sample_uniform(limit: float) -> Tensor:
        return limit * (2 * torch.rand(count, 1, 1, 1) - 1)

    angle, zoom = sample_uniform(0.15), 1 + sample_uniform(0.12)
    side = sample_uniform(1).sign() if mirror else 1
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    warp = torch.cat([cos * side, -sin, sample_uniform(0.1), sin * side, cos, sample_uniform(0.1)], dim=1).reshape(
        count, 2, 3
    )
    grid = functional.affine_grid(warp, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    images = images.lerp(functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False), sample_uniform(0.7).abs())
    images = (images - 0.5) * (1 + sample_uniform(0.3)) + 0.5 + sample_uniform(0.15)
    return (images + sample_uniform(0.04) * torch.randn_like(images)).clamp(0, 1)


def _generate_negatives(images: Tensor) -> Tensor:
    """Return blurred images with noise of a random scale and strength."""
    if not len(images):
        return images
    size = images.shape[2:]
    resolution = int(torch.randint(min(3, size[0]), size[0] + 1, ()))
    noise = functional.interpolate(torch.randn(*images.shape[:2], resolution, resolution), size, mode="bilinear")
    blurred = functional.interpolate(functional.adaptive_avg_pool2d(images, 3), size, mode="bilinear")
    return (blurred + 0.5 * torch.rand(len(images), 1, 1, 1) * noise).clamp(0, 1)
