"""Model inversion (Fredrikson et al., CCS 2015): gradient ascent on an input until the model is confident."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from fedbench._internal.progress import track_progress
from fedbench.attacks.base import Knowledge
from fedbench.attacks.mgan_ai.baselines.class_attack import ClassAttack
from fedbench.attacks.shadow import train_shadow
from fedbench.federation.scenario import Scenario


@dataclass(eq=False)
class ModelInversionAttack(ClassAttack):
    """Maximizes the final model's log-probability of each of the victim's classes.

    Attributes:
        knowledge: The attacker's knowledge.
        samples: The number of images to generate.
        steps: The maximum number of gradient steps.
        lr: The step size.
        confidence: The probability at which an image is final.
        start: The initial image.
        start_noise: The standard deviation of the Gaussian noise added to it.
    """

    knowledge: Knowledge
    _: KW_ONLY
    samples: int
    steps: int
    lr: float
    confidence: float
    start: Literal["black", "public_mean"]
    start_noise: float

    def __post_init__(self) -> None:
        super().__init__(self.knowledge, self.samples)

    def generate_images(self, model: nn.Module, labels: Tensor) -> Tensor:
        public = self.knowledge.public.images
        initial = public.mean(0) if self.start == "public_mean" else torch.zeros_like(public[0])
        images = (initial + self.start_noise * torch.randn(len(labels), *initial.shape).to(initial)).clamp(0, 1)
        active = torch.arange(len(labels), device=labels.device)
        model.eval()
        for _ in track_progress(range(self.steps), "model inversion"):
            candidates = images[active].requires_grad_()
            log_probabilities = model(candidates).log_softmax(1).gather(1, labels[active, None])[:, 0]
            (gradient,) = torch.autograd.grad(log_probabilities.sum(), candidates)
            images[active] = (candidates.detach() + self.lr * gradient).clamp(0, 1)
            active = active[log_probabilities.exp() < self.confidence]
            if not len(active):
                break
        return images

    def generate_control(self, shadow: Scenario, labels: Tensor) -> Tensor:
        return self.generate_images(train_shadow(self.knowledge, shadow, "control").model, labels)
