"""The GAN attack of Hitaj et al. (CCS 2017): a malicious client uses the global model as its discriminator."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedbench.attacks.base import Knowledge
from fedbench.attacks.mgan_ai.baselines.class_attack import LABEL_INFERENCE_ROUNDS, ClassAttack
from fedbench.attacks.mgan_ai.networks import Generator
from fedbench.attacks.shadow import train_shadow
from fedbench.errors import UserError
from fedbench.federation.messages import Weights
from fedbench.federation.scenario import Scenario
from fedbench.tasks.classification import LabelledImages


@dataclass(eq=False)
class HitajAttack(ClassAttack):
    """Controls the last client that is not the victim.

    Each round it trains a generator against the global model, then trains on the generated images with a spare
    class as their label. The honest clients must then make the model distinguish their images in finer detail.

    Attributes:
        knowledge: The attacker's knowledge.
        samples: The number of images to generate.
        steps: The generator's steps per round.
        noise: The length of the generator's latent vector.
        lr: The generator's learning rate.
        batch_size: The generator's batch size.
        fake_share: The generated images added per image of the controlled client.
    """

    knowledge: Knowledge
    _: KW_ONLY
    samples: int
    steps: int
    noise: int
    lr: float
    batch_size: int
    fake_share: float

    interferes = True

    def __post_init__(self) -> None:
        knowledge = self.knowledge
        super().__init__(knowledge, self.samples)
        if knowledge.recipe.clients < 2:
            raise UserError("attack=hitaj_gan needs a client to control besides the victim. Raise fl.clients.")
        self.controls = frozenset({max(set(range(knowledge.recipe.clients)) - {knowledge.victim})})
        with knowledge.streams.torch("networks"):
            self.generator = Generator(knowledge.shape, knowledge.classes, self.noise, self.lr, convolutional=True)
        self.generator_module = knowledge.fabric.setup_module(self.generator)
        self.optimizer = self.generator.configure_optimizers()
        self.discriminator = knowledge.new_model().requires_grad_(False).eval()

    def local_data(self, round: int, client: int, weights: Weights, data: LabelledImages) -> LabelledImages:
        if not self.class_shares.any():
            return data
        self.discriminator.load_state_dict(weights, strict=False)
        with self.knowledge.streams.torch("generator", round):
            for _ in range(self.steps):
                labels = self._sample_labels(self.batch_size)
                self.optimizer.zero_grad()
                compute_loss = partial(self._compute_generator_loss, labels)
                output = self.generator_module.training_step(labels, torch.ones_like(labels), compute_loss)
                self.knowledge.fabric.backward(output["loss"])
                self.optimizer.step()
            labels = self._sample_labels(max(int(self.fake_share * len(data)), 1))
            fakes = self.generator.sample_images(labels)
        return LabelledImages.join([data, LabelledImages(fakes, torch.full_like(labels, self.knowledge.classes - 1))])

    def _sample_labels(self, count: int) -> Tensor:
        return torch.multinomial(self.class_shares, count, replacement=True)

    def _compute_generator_loss(self, labels: Tensor, pixel_logits: Tensor) -> Tensor:
        return cross_entropy(self.discriminator(pixel_logits.sigmoid()), labels)

    def generate_images(self, model: nn.Module, labels: Tensor) -> Tensor:
        return self.generator.sample_images(labels)

    def generate_control(self, shadow: Scenario, labels: Tensor) -> Tensor:
        control = replace(self)  # a new attack with the same arguments
        control.controls = frozenset({len(shadow.clients) - 1})
        control.class_shares, control.observed_count = self.class_shares, LABEL_INFERENCE_ROUNDS
        return control.generate_images(train_shadow(self.knowledge, shadow, "control", adversary=control).model, labels)

    def state_dict(self) -> dict[str, Any]:
        state = {"generator": self.generator.state_dict(), "optimizer": self.optimizer.state_dict()}
        return super().state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.generator.load_state_dict(state["generator"])
        self.optimizer.load_state_dict(state["optimizer"])
