"""Schemas of the `prior` group. The files in conf/prior describe each setting."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from fedbench.settings import BelowOne, Settings

if TYPE_CHECKING:
    from fedbench.models.priors.base import Prior, PriorContext


class PriorSettings(Settings):
    """Calling it with a `PriorContext` gives a frozen `Prior`. `seed` is separate from the run's, so runs share it."""

    seed: NonNegativeInt = 0

    def __call__(self, context: PriorContext) -> Prior:
        from fedbench._internal.random_streams import Streams

        with Streams(self.seed).torch("prior"):
            prior = self.build_prior(context)
        return prior.to(context.fabric.device).eval().requires_grad_(False)

    @abstractmethod
    def build_prior(self, context: PriorContext) -> Prior:
        """Train or load the prior for `context`."""


class Dcgan(PriorSettings):
    """A WGAN-GP that is trained on the public images. The fields are those of `DcganOptions`."""

    conditional: bool
    latent: PositiveInt
    width: PositiveInt
    kernel: Literal[2, 4]
    max_size: PositiveInt
    epochs: PositiveInt
    max_steps: PositiveInt | None
    batch_size: PositiveInt
    critic_steps: PositiveInt
    lr: PositiveFloat
    penalty: NonNegativeFloat
    averaging: BelowOne
    reconstruction: NonNegativeFloat
    architecture: Literal["dcgan", "residual"] = "dcgan"
    generator_lr: PositiveFloat | None = None
    lr_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    one_sided: bool = False
    penalty_samples: PositiveInt | None = None

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.dcgan import build_dcgan
        from fedbench.models.priors.networks import DcganOptions

        return build_dcgan(context, DcganOptions(**self.model_dump()))


class Pca(PriorSettings):
    """The public images' mean and up to `components` principal components."""

    components: PositiveInt

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.linear import build_pca

        return build_pca(context, self.components)


class Dct(PriorSettings):
    """The `components` DCT coefficients that vary most over the public images."""

    components: PositiveInt

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.linear import build_dct

        return build_dct(context, self.components)


class Custom(PriorSettings):
    """A user's generator. The fields are the arguments of `build_custom`."""

    factory: str | None
    latent: PositiveInt
    conditional: bool
    output_range: list[float]

    @field_validator("output_range")
    @classmethod
    def _check_output_range(cls, values: list[float]) -> list[float]:
        if len(values) != 2 or values[0] >= values[1]:
            raise ValueError("give the values of black and white, such as [-1,1]")
        return values

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.custom import build_custom

        return build_custom(context, self.factory, self.latent, self.conditional, self.output_range)


class BigGan(PriorSettings):
    """A pretrained BigGAN. The fields are the arguments of `build_biggan`."""

    path: str | None
    truncation: Annotated[float, Field(gt=0, le=1)]
    chunk: PositiveInt

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.biggan import build_biggan

        return build_biggan(context, self.path, self.truncation, self.chunk)


class SdVae(PriorSettings):
    """A pretrained autoencoder's decoder. The fields are the arguments of `build_sd_vae`."""

    model: str
    size: Annotated[int, Field(ge=8, multiple_of=8)]
    components: PositiveInt
    max_images: Annotated[int, Field(ge=2)]
    chunk: PositiveInt

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.hub import build_sd_vae

        return build_sd_vae(context, self.model, self.size, self.components, self.max_images, self.chunk)


class Ddpm(PriorSettings):
    """A pretrained diffusion model. The fields are the arguments of `build_ddpm`."""

    model: str
    steps: Annotated[int, Field(ge=2, le=1000)]
    chunk: PositiveInt

    def build_prior(self, context: PriorContext) -> Prior:
        from fedbench.models.priors.hub import build_ddpm

        return build_ddpm(context, self.model, self.steps, self.chunk)
