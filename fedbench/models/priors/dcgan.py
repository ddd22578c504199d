"""GGL's prior: a convolutional generator trained on the public images with WGAN-GP."""

import copy
import logging
import math
from typing import Any

import torch
from lightning import Fabric
from torch import Tensor

from fedbench._internal.cache import load_or_resume
from fedbench._internal.checkpoints import Checkpoint
from fedbench._internal.progress import track_progress
from fedbench._internal.random_streams import Streams
from fedbench.errors import UserError
from fedbench.models.priors.base import TANH_RANGE, Prior, PriorContext, convert_images
from fedbench.models.priors.linear import compute_principal_components
from fedbench.models.priors.networks import Critic, DcganOptions, build_generator
from fedbench.tasks.classification import LabelledImages

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL = 100
STATEFUL_ATTRIBUTES = ("generator", "critic", "average", "generator_optimizer", "critic_optimizer")
# The source files that determine the weights. Training is slow, so a change to any other file keeps the cache entry.
TRAINING_SOURCES = (
    "models/priors/dcgan.py",
    "models/priors/networks.py",
    "models/priors/linear.py",
    "_internal/random_streams.py",
)


def build_dcgan(context: PriorContext, options: DcganOptions) -> Prior:
    """Train a generator with `options` on `context.public`, or load it from the cache."""
    public = context.public.to("cpu")
    channels, *size = public.images.shape[1:]
    shape = (channels, *(min(side, options.max_size) for side in size))
    classes = context.classes if options.conditional else 1
    labels = public.labels if options.conditional else torch.zeros_like(public.labels)
    images = 2 * convert_images(public.images, shape) - 1

    def train_generator(checkpoint: Checkpoint) -> dict[str, Tensor]:
        return DcganTrainer(options, LabelledImages(images, labels), classes, context.fabric).fit(checkpoint)

    # Adversarial training amplifies differences in rounding, which depends on the device and the thread count.
    hardware = [context.fabric.device.type, torch.get_num_threads()]
    key = ["dcgan", options, classes, images, labels, torch.get_rng_state(), hardware]
    state = load_or_resume(context.cache / "priors", key, train_generator, TRAINING_SOURCES)
    generator = build_generator(options, shape, classes)
    generator.load_state_dict(state)
    return Prior(generator, options.latent, context, conditional=True, output_range=TANH_RANGE)


class DcganTrainer:
    """Trains with WGAN-GP. Each step has its own CPU random stream, so a checkpoint needs no random state.

    Args:
        options: The architecture and hyperparameters.
        data: The training images, in [-1, 1].
        classes: The number of classes, which is 1 for an unconditional model.
        fabric: Provides the device.
    """

    def __init__(self, options: DcganOptions, data: LabelledImages, classes: int, fabric: Fabric) -> None:
        self.options, self.fabric = options, fabric
        shape = tuple(data.images.shape[1:])
        self.generator, self.critic = build_generator(options, shape, classes), Critic(options, shape, classes)
        means, codes, axes = _fit_class_gaussians(data, classes, options.latent)
        self.generator.initialize_from_gaussians(means, axes)
        self.average = copy.deepcopy(self.generator).to(fabric.device)
        self.generator_module = fabric.setup_module(self.generator)
        self.critic_module = fabric.setup_module(self.critic)
        self.generator_optimizer = self.generator.configure_optimizers()
        self.critic_optimizer = self.critic.configure_optimizers()
        self.codes, self.data = codes.to(fabric.device), data.to(fabric.device)
        steps = math.ceil(options.epochs * len(data) / (options.batch_size * options.critic_steps))
        self.completed_steps, self.total_steps = 0, min(steps, options.max_steps or steps)

    @torch.enable_grad()
    def fit(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Train, resuming from `checkpoint` if it exists, and return the averaged generator's weights."""
        if state := checkpoint.load():
            self.load_state_dict(state)
        log.info("Training the prior, which is then cached: steps %d to %d", self.completed_steps + 1, self.total_steps)
        for step in track_progress(range(self.completed_steps, self.total_steps), "prior"):
            with Streams(self.options.seed).torch("step", step):
                self._run_step()
            self._update_average()
            self.completed_steps += 1
            if self.completed_steps % CHECKPOINT_INTERVAL == 0:
                checkpoint.save(self.state_dict())
        return self.average.state_dict()

    def _run_step(self) -> None:
        options = self.options
        for _ in range(options.critic_steps):
            indices = torch.randint(len(self.data), [options.batch_size])
            reals, noise = self.data[indices], torch.randn(options.batch_size, options.latent).to(self.codes)
            fakes = self.generator_module(noise, reals.labels)
            loss = self.critic_module.training_step(fakes.detach(), reals.images, reals.labels)
            self._apply_gradient(loss, self.critic_optimizer)
        codes = torch.cat([self.codes[indices], noise[:, self.codes.shape[1] :]], dim=1)
        loss = self.generator_module.training_step(fakes, reals.images, reals.labels, codes, self.critic)
        self._apply_gradient(loss, self.generator_optimizer)

    def _apply_gradient(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        if not loss.isfinite():
            raise UserError("Training the prior diverged. Lower attack.prior.lr.")
        remaining = 1 - self.completed_steps / self.total_steps
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * remaining / max(remaining, self.options.lr_decay)
        optimizer.zero_grad()
        self.fabric.backward(loss, inputs=optimizer.param_groups[0]["params"])
        optimizer.step()

    def _update_average(self) -> None:
        weight = max(1 - self.options.averaging, 10 / (10 + self.completed_steps))  # larger during warm-up
        for mean, value in zip(self.average.state_dict().values(), self.generator.state_dict().values(), strict=True):
            if value.is_floating_point():
                mean.lerp_(value, weight)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in STATEFUL_ATTRIBUTES} | {"done": self.completed_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completed_steps = state["done"]
        for name in STATEFUL_ATTRIBUTES:
            getattr(self, name).load_state_dict(state[name])


def _fit_class_gaussians(data: LabelledImages, classes: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the class means, and the scores and axes of up to `count` principal components around them."""
    means = data.images.mean(0).repeat(classes, 1, 1, 1)  # for a class without images
    for label in data.labels.unique():
        means[label] = data.images[data.labels == label].mean(0)
    return means, *compute_principal_components(data.images - means[data.labels], count)
