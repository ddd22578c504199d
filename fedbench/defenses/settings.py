"""Schemas of the `defense` group. Calling one with a `Deployment` builds the defense.

The files in conf/defense describe each setting.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedbench.errors import require_extra
from fedbench.settings import BelowOne, OnImages, Probability, Settings

if TYPE_CHECKING:
    from fedbench.federation.hooks import Defense, Deployment


class SecureAggregation(Settings):
    """Pairwise masking. A round needs `min_cohort` updates."""

    min_cohort: Annotated[int, Field(ge=2)]

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators.secure_aggregation import MaskedAggregator
        from fedbench.federation.hooks import Defense

        return Defense(MaskedAggregator(deployment.recipe.cohort_size, self.min_cohort))


class Homomorphic(Settings):
    """CKKS encryption. A round needs `min_cohort` updates."""

    min_cohort: Annotated[int, Field(ge=2)]

    def __call__(self, deployment: Deployment) -> Defense:
        with require_extra("homomorphic", "defense=homomorphic"):
            from fedbench.defenses.aggregators.homomorphic import EncryptedAggregator
        from fedbench.federation.hooks import Defense

        return Defense(EncryptedAggregator(deployment.recipe.cohort_size, self.min_cohort))


class Enclave(Settings):
    """A simulated trusted execution environment. A round needs `min_cohort` updates."""

    min_cohort: Annotated[int, Field(ge=2)]

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators.confidential import EnclaveAggregator
        from fedbench.federation.hooks import Defense

        return Defense(EnclaveAggregator(deployment.recipe.cohort_size, self.min_cohort))


class DynamicParticipation(Settings):
    """The victim joins with `probability`, from round `joins_after` until round `leaves_after`."""

    probability: Probability
    joins_after: NonNegativeInt
    leaves_after: NonNegativeInt | None

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.participation import IntermittentParticipation

        return IntermittentParticipation(deployment, self.probability, self.joins_after, self.leaves_after)


class Noise(Settings):
    """Gaussian noise with standard deviation `sigma`, in units of the gradient."""

    sigma: NonNegativeFloat

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.postprocessors.perturbation import GradientNoise

        return GradientNoise(self.sigma, deployment.recipe)


class Clip(Settings):
    """Clipping to the L2 norm `bound`, of each tensor if `per_layer` is set and otherwise of the whole update."""

    bound: PositiveFloat
    per_layer: bool

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.postprocessors.perturbation import GradientClipping

        return GradientClipping(self.bound, self.per_layer, deployment.recipe)


class Sparsify(Settings):
    """Zeroing of the fraction `rate` of each tensor's entries, smallest first."""

    rate: BelowOne

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.postprocessors.compression import Sparsification

        return Sparsification(self.rate)


class Quantize(Settings):
    """Uniform quantization of each tensor to `bits` bits."""

    bits: Annotated[int, Field(ge=2, le=24)]  # 1 bit has no level for zero, and float32 has a 24-bit significand

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.postprocessors.compression import Quantization

        return Quantization(self.bits)


class Soteria(OnImages):
    """Pruning of the fraction `rate` of the last layer's input features, scored on up to `max_images` images."""

    rate: BelowOne
    max_images: Annotated[int, Field(ge=2)]  # BatchNorm in train mode may need 2 images

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.postprocessors.soteria import FeaturePruning

        return FeaturePruning(self.rate, self.max_images)


class DifferentialPrivacy(Settings):
    """Client-level differential privacy. The fields are those of `ClientLevelPrivacy`."""

    placement: Literal["local", "central"]
    noise_multiplier: NonNegativeFloat
    bound: PositiveFloat
    delta: Annotated[float, Field(gt=0, lt=1)]
    nominal_samples: PositiveInt | None = None

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.privacy.client_level import ClientLevelPrivacy

        return ClientLevelPrivacy(deployment, **self.model_dump())


class Krum(Settings):
    """Multi-Krum, which tolerates `malicious` clients and averages `keep` updates."""

    malicious: NonNegativeInt
    keep: PositiveInt

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators import robust
        from fedbench.federation.hooks import Defense

        return Defense(robust.Krum(deployment.recipe.cohort_size, self.malicious, self.keep))


class Median(Settings):
    """The coordinate-wise median."""

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators import robust
        from fedbench.federation.hooks import Defense

        return Defense(robust.Median(deployment.recipe.cohort_size))


class TrimmedMean(Settings):
    """The coordinate-wise mean without the fraction `trim` of values at each end."""

    trim: Annotated[float, Field(gt=0, lt=0.5)]

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators import robust
        from fedbench.federation.hooks import Defense

        return Defense(robust.TrimmedMean(deployment.recipe.cohort_size, self.trim))


class FreqFed(Settings):
    """The mean of the majority cluster of the clients' low-frequency weights."""

    def __call__(self, deployment: Deployment) -> Defense:
        from fedbench.defenses.aggregators.freqfed import FrequencyClustering
        from fedbench.federation.hooks import Defense

        return Defense(FrequencyClustering(deployment.recipe.cohort_size))
