"""Schemas of the speaker audits. conf/auditing.yaml explains each setting."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from fedbench.attacks.threat_model import ThreatModel
from fedbench.settings import OnSpeech, Settings

if TYPE_CHECKING:
    from fedbench.attacks.base import Attack, Knowledge
    from fedbench.attacks.speaker.base import Auditor


class Study(Settings):
    """The schema of `attack.study`. `AuditStudy` describes the fields."""

    vary: Literal["speakers", "queries", "shadows", "architecture"]
    repeats: PositiveInt
    values: list[PositiveInt] = Field(default_factory=list)
    models: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if not (self.models if self.vary == "architecture" else self.values):
            raise ValueError("a study needs values, or models if vary=architecture")
        if self.vary == "shadows" and min(self.values) < 2:
            raise ValueError("with vary=shadows, values must be 2 or more, since shadows are each other's references")
        return self


class Audit(OnSpeech):
    """The settings that all speaker audits share."""

    threat_model: ClassVar[ThreatModel] = ThreatModel(
        adversary="a black-box auditor", knows_defense=True, has_target_samples=True
    )
    is_strongest: ClassVar[bool] = False  # whether its failure can give `no_leak_found`; subclasses do not inherit it

    queries: PositiveInt = 8
    recordings: Literal["trained", "unseen"] = "trained"
    shadows: PositiveInt = 2
    study: Study | None = None

    @abstractmethod
    def build_auditor(self) -> Auditor:
        """Return an untrained auditor."""

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.scope import is_declared_strongest
        from fedbench.attacks.speaker.attack import ShadowSpeakerAudit
        from fedbench.attacks.speaker.studies import AuditStudy

        return ShadowSpeakerAudit(
            knowledge,
            build_auditor=self.build_auditor,
            query_count=self.queries,
            recordings=self.recordings,
            shadow_count=self.shadows,
            study=AuditStudy(**dict(self.study)) if self.study else None,
            is_strongest=is_declared_strongest(self),
        )


class SpeakerAudit(Audit):
    """`attack=speaker_audit`, the only audit that also applies to a deployed recognizer."""

    is_strongest = True

    shadows: Annotated[int, Field(ge=2)] = 2
    confidence: bool = True

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.speaker.deployed_audit import DeployedSpeakerAudit, DeployedTargets

        if isinstance(knowledge.target_samples, DeployedTargets):
            return DeployedSpeakerAudit(knowledge, uses_confidence=self.confidence)
        return super().__call__(knowledge)

    def build_auditor(self) -> Auditor:
        from fedbench.attacks.speaker.calibrated import CalibratedAuditor

        return CalibratedAuditor(uses_confidence=self.confidence)


class AudioAuditor(Audit):
    """`attack=audio_auditor`."""

    def build_auditor(self) -> Auditor:
        from fedbench.attacks.speaker.published import TreeAuditor

        return TreeAuditor()


class AudioAuditor2021(Audit):
    """`attack=audio_auditor_2021`."""

    def build_auditor(self) -> Auditor:
        from fedbench.attacks.speaker.published import ForestAuditor

        return ForestAuditor()
