"""Schemas of the baseline attacks. The YAML files explain each setting."""

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fedbench.attacks.threat_model import ThreatModel
from fedbench.settings import OnImages, Probability

if TYPE_CHECKING:
    from fedbench.attacks.base import Attack, Knowledge


class ModelInversion(OnImages):
    """`attack=model_inversion`."""

    threat_model: ClassVar[ThreatModel] = ThreatModel(
        adversary="an honest-but-curious server (using updates only to infer the victim's classes)",
        observes_updates=True,
    )

    samples: PositiveInt
    steps: PositiveInt
    lr: PositiveFloat
    confidence: Probability
    start: Literal["black", "public_mean"]
    start_noise: NonNegativeFloat

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.mgan_ai.baselines.model_inversion import ModelInversionAttack

        return ModelInversionAttack(knowledge, **self.model_dump())


class Hitaj(OnImages):
    """`attack=hitaj_gan`. The paper assumes the victim's classes; here they are inferred from updates."""

    threat_model: ClassVar[ThreatModel] = ThreatModel(
        adversary="a malicious client (using the server's view only to infer the victim's classes)",
        observes_updates=True,
        controls_clients=True,
    )

    samples: PositiveInt
    steps: PositiveInt
    noise: PositiveInt
    lr: PositiveFloat
    batch_size: PositiveInt
    fake_share: NonNegativeFloat
    spare_classes: PositiveInt  # only validated: the attack needs dataset.spare_classes above 0

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.mgan_ai.baselines.hitaj import HitajAttack

        return HitajAttack(knowledge, **self.model_dump(exclude={"spare_classes"}))
