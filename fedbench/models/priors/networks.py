"""The WGAN-GP's generators and their critic. With one class, they are unconditional."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, mse_loss, one_hot, pad

ADAM_BETAS = (0.5, 0.9)
NEGATIVE_SLOPE = 0.2
GRID_STRIDE = 8  # pixels per position of the coarsest feature map
POSITION_GAIN = 10.0  # of the position bias, which would otherwise change slowly at Adam's rate
CLASS_GAIN = 4.0  # of the one-hot label, whose effect the latents would otherwise dominate


@dataclass(frozen=True)
class DcganOptions:
    """The WGAN-GP's architecture and training.

    Attributes:
        seed: The seed of the training steps.
        conditional: Whether both networks take the label.
        latent: The number of latent values.
        width: The number of channels in the layers next to the image.
        kernel: The kernel size of the generator's transposed convolutions.
        max_size: The maximum side length at which images are learned.
        epochs: The number of passes of the critic over the public images.
        max_steps: The maximum number of generator steps. None for no limit.
        batch_size: The number of images per step.
        critic_steps: The number of critic steps per generator step.
        lr: Adam's learning rate.
        penalty: The weight of the critic's gradient penalty.
        averaging: The decay of the moving average of the generator's weights.
        reconstruction: The weight of the generator's loss for reconstructing images from their principal components.
        architecture: The kind of generator and critic.
        generator_lr: The generator's learning rate. None for `lr`.
        lr_decay: The final fraction of the steps, over which the learning rates decay linearly to zero.
        one_sided: Whether only gradient norms above 1 are penalized.
        penalty_samples: The number of images per batch on which the penalty is estimated. None for all.
    """

    seed: int
    conditional: bool
    latent: int
    width: int
    kernel: int
    max_size: int
    epochs: int
    max_steps: int | None
    batch_size: int
    critic_steps: int
    lr: float
    penalty: float
    averaging: float
    reconstruction: float
    architecture: Literal["dcgan", "residual"]
    generator_lr: float | None
    lr_decay: float
    one_sided: bool
    penalty_samples: int | None


class Generator(LightningModule):
    """Base class of the generators, sized by `options`, of images of `shape` in [-1, 1] for `classes` classes."""

    def __init__(self, options: DcganOptions, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.options, self.shape, self.classes = options, shape, classes

    def initialize_from_gaussians(self, means: Tensor, axes: Tensor) -> None:
        """Receive the training images' class `means` and scaled principal `axes`, before the first step."""

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        classes = labels if self.options.conditional else torch.zeros_like(labels)
        return self.generate_uncropped(latents, classes)[..., : self.shape[1], : self.shape[2]]

    def generate_uncropped(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return images that are at least as large as `shape`. An unconditional generator's `labels` are zero."""
        raise NotImplementedError

    def training_step(
        self, fakes: Tensor, reals: Tensor, labels: Tensor, codes: Tensor, critic: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the adversarial loss of `fakes`, plus the loss of reconstructing `reals` from their PCA `codes`."""
        loss = -critic(fakes, labels).mean()
        if self.options.reconstruction:
            loss = loss + self.options.reconstruction * mse_loss(self(codes, labels), reals)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.options.generator_lr or self.options.lr, ADAM_BETAS, fused=True)


class DcganGenerator(Generator):
    """A projection and three upsampling layers."""

    def __init__(self, options: DcganOptions, shape: tuple[int, ...], classes: int) -> None:
        super().__init__(options, shape, classes)
        width, grid = options.width, _get_grid_shape(options, shape)
        self.project = nn.Sequential(nn.Linear(options.latent + classes, math.prod(grid)), nn.Unflatten(1, grid))
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([4 * width, 2 * width, width, shape[0]]):
            layers += [nn.BatchNorm2d(inputs), nn.ReLU(), _build_upsampling(inputs, outputs, options.kernel)]
        self.layers = nn.Sequential(*layers, nn.Tanh())

    def generate_uncropped(self, latents: Tensor, labels: Tensor) -> Tensor:
        grid = self.project(torch.cat([latents, CLASS_GAIN * one_hot(labels, self.classes)], dim=1))
        return self.layers(_to_channels_last(grid))


class ResidualGenerator(Generator):
    """A fixed linear map from the latents to an image, plus a U-Net's correction of that image, which starts at zero.

    The linear map gives the training images' mean and leading covariances, which are slow to learn adversarially.
    """

    def __init__(self, options: DcganOptions, shape: tuple[int, ...], classes: int) -> None:
        super().__init__(options, shape, classes)
        width, (_, rows, columns) = options.width, _get_grid_shape(options, shape)
        self.means, self.axes = nn.Buffer(torch.zeros(classes, *shape)), nn.Buffer(torch.zeros(options.latent, *shape))
        self.down = nn.ModuleList([nn.Conv2d(shape[0], width, 4, 2, 1), nn.Conv2d(width, 2 * width, 4, 2, 1)])
        self.position_bias = nn.Parameter(torch.zeros(2 * width, 2 * rows, 2 * columns))
        self.up = _build_upsampling(2 * width, width, options.kernel)
        self.output = _build_upsampling(width, shape[0], options.kernel)
        for layer in self.down:
            nn.init.kaiming_normal_(layer.get_parameter("weight"), NEGATIVE_SLOPE)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def initialize_from_gaussians(self, means: Tensor, axes: Tensor) -> None:
        self.means.copy_(means)
        self.axes[: len(axes)] = axes

    def generate_uncropped(self, latents: Tensor, labels: Tensor) -> Tensor:
        images = _to_channels_last(_pad_to_grid(self.means[labels] + torch.tensordot(latents, self.axes, dims=1)))
        fine = leaky_relu(self.down[0](images), NEGATIVE_SLOPE)
        coarse = leaky_relu(self.down[1](fine) + POSITION_GAIN * self.position_bias, NEGATIVE_SLOPE)
        return (images + self.output(leaky_relu(self.up(coarse) + fine, NEGATIVE_SLOPE))).clamp(-1, 1)


class Critic(LightningModule):
    """Three strided convolutions, then a shared score plus the label's score. The arguments are as in `Generator`."""

    def __init__(self, options: DcganOptions, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.options, is_residual = options, options.architecture == "residual"
        channels = pairwise([shape[0], options.width, 2 * options.width, 4 * options.width])
        # Even kernels cover the pixels uniformly, so their gradient has no checkerboard pattern.
        kernels = (4, 4, 2) if is_residual else (3, 3, 3)
        layers: list[nn.Module] = []
        for (inputs, outputs), kernel in zip(channels, kernels, strict=True):
            layers += [nn.Conv2d(inputs, outputs, kernel, 2, (kernel - 1) // 2), nn.LeakyReLU(NEGATIVE_SLOPE)]
        layers.append(nn.Flatten())
        feature_count = math.prod(_get_grid_shape(options, shape))
        if is_residual:  # a hidden layer relates regions that are farther apart than the receptive field
            layers += [nn.Linear(feature_count, 4 * options.width), nn.LeakyReLU(NEGATIVE_SLOPE)]
            feature_count = 4 * options.width
        self.layers = nn.Sequential(*layers, nn.Linear(feature_count, classes + 1))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.layers(_to_channels_last(_pad_to_grid(images)))
        return scores[:, -1] + scores.gather(1, labels[:, None])[:, 0] if self.options.conditional else scores[:, -1]

    def training_step(self, fakes: Tensor, reals: Tensor, labels: Tensor) -> Tensor:
        """Return the WGAN-GP loss. `labels` holds the classes of both `fakes` and `reals`."""
        count = self.options.penalty_samples
        interpolated = reals.lerp(fakes, torch.rand(len(reals), 1, 1, 1).to(reals))[:count].requires_grad_()
        (gradients,) = torch.autograd.grad(self(interpolated, labels[:count]).sum(), interpolated, create_graph=True)
        excess = gradients.flatten(1).norm(dim=1) - 1
        penalty = (excess.relu() if self.options.one_sided else excess).square().mean()
        real_scores, fake_scores = self(torch.cat([reals, fakes]), labels.repeat(2)).chunk(2)
        return fake_scores.mean() - real_scores.mean() + self.options.penalty * penalty

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.options.lr, ADAM_BETAS, fused=True)


def build_generator(options: DcganOptions, shape: tuple[int, ...], classes: int) -> Generator:
    """Build the generator of `options.architecture`. The arguments are those of `Generator`."""
    return (ResidualGenerator if options.architecture == "residual" else DcganGenerator)(options, shape, classes)


def _build_upsampling(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.ConvTranspose2d(inputs, outputs, kernel, 2, kernel // 2 - 1)


def _get_grid_shape(options: DcganOptions, shape: tuple[int, ...]) -> tuple[int, int, int]:
    return 4 * options.width, math.ceil(shape[1] / GRID_STRIDE), math.ceil(shape[2] / GRID_STRIDE)


def _pad_to_grid(images: Tensor) -> Tensor:
    rows, columns = (-side % GRID_STRIDE for side in images.shape[2:])
    return pad(images, (0, columns, 0, rows)) if rows or columns else images


def _to_channels_last(maps: Tensor) -> Tensor:
    """Convolutions on a CPU are fastest in this memory format."""
    return maps.contiguous(memory_format=torch.channels_last)
