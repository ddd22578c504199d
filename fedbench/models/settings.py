"""Schemas of the image classifiers. Calling one with an image shape and a class count builds the network."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedbench.errors import UserError
from fedbench.settings import BelowOne, OnImages

if TYPE_CHECKING:
    from torch import nn


class Classifier(OnImages):
    """Optional convolutions, then dense layers. The fields are the arguments of `build_classifier`."""

    channels: list[PositiveInt] = Field(default_factory=list)
    strides: list[PositiveInt] = Field(default_factory=list)
    kernel: PositiveInt = 3
    padded: bool = True
    pool: bool = False
    batch_norm: bool = False
    hidden: list[PositiveInt] = Field(default_factory=list)
    negative_slope: BelowOne = 0.0

    @model_validator(mode="after")
    def _check_stride_count(self) -> Self:
        if len(self.strides) != len(self.channels):
            raise ValueError("channels and strides need one entry each for every convolution")
        return self

    def __call__(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.classifiers import build_classifier

        return build_classifier(shape, classes, **self.model_dump())


class Network(OnImages):
    """A network whose input is (image - `mean`) / `std`. A subclass implements `build_network`."""

    mean: list[float] = Field(default_factory=lambda: [0.0])
    std: list[PositiveFloat] = Field(default_factory=lambda: [1.0])

    @model_validator(mode="after")
    def _check_channel_count(self) -> Self:
        if not {len(self.mean), len(self.std)} <= {1, 3}:
            raise ValueError("mean and std need one entry, or three")
        return self

    @abstractmethod
    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        """Build the network for images of `shape` and `classes` classes, without normalization or validation."""

    def get_normalization(self, network: nn.Module) -> tuple[list[float], list[float]]:
        """Return the mean and standard deviation by which the input of `network` is normalized."""
        return self.mean, self.std

    def __call__(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.normalization import NormalizedModel
        from fedbench.models.validation import validate_classifier

        network = self.build_network(shape, classes)
        model = NormalizedModel(network, *self.get_normalization(network))
        validate_classifier(model, shape, classes)
        return model


class RgbNetwork(Network):
    """A network with three input channels, over which a grayscale image is repeated."""

    mean: list[float] = Field(default_factory=lambda: [0.5] * 3)
    std: list[PositiveFloat] = Field(default_factory=lambda: [0.5] * 3)


class LibraryNetwork(RgbNetwork):
    """The library model `name`, built with `options`. If `pretrained`, its weights set `mean` and `std`."""

    name: str
    pretrained: bool = False
    options: dict[str, Any] = Field(default_factory=dict)


class Torchvision(LibraryNetwork):
    """One of torchvision's classifiers."""

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.libraries import build_torchvision

        return build_torchvision(self.name, self.pretrained, classes, self.options)

    def get_normalization(self, network: nn.Module) -> tuple[list[float], list[float]]:
        from fedbench.models.libraries import get_torchvision_normalization

        return get_torchvision_normalization(self.name) if self.pretrained else (self.mean, self.std)


class Timm(LibraryNetwork):
    """One of timm's classifiers."""

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.libraries import build_timm

        return build_timm(self.name, self.pretrained, classes, self.options)

    def get_normalization(self, network: Any) -> tuple[list[float], list[float]]:
        source = network.pretrained_cfg if self.pretrained else dict(self)
        return list(source["mean"]), list(source["std"])


class CifarResNet18(RgbNetwork):
    """The ResNet-18 variant for 32 px images, whose last feature map is 4 x 4."""

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.libraries import build_cifar_resnet18

        return build_cifar_resnet18(classes)


class LeNet(Network):
    """The LeNet of "Deep Leakage from Gradients", which is twice differentiable."""

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.classifiers import build_lenet

        return build_lenet((max(shape[0], len(self.mean), len(self.std)), *shape[1:]), classes)


class SmallVit(RgbNetwork):
    """A vision transformer of `layers` blocks with `heads` heads, sizes `width` and `mlp_width`, and `patch` size."""

    patch: PositiveInt = 4
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    width: PositiveInt = 64
    mlp_width: PositiveInt = 128

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.libraries import build_small_vit

        size = {"num_layers": self.layers, "num_heads": self.heads, "hidden_dim": self.width, "mlp_dim": self.mlp_width}
        return build_small_vit(shape, classes, self.patch, **size)


class Custom(Network):
    """A user's network, from the function that `factory` names."""

    factory: str | None = None

    def build_network(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        if not self.factory:
            raise UserError("model=custom needs model.factory=file.py:function or package.module:function.")
        from fedbench.models.validation import build_from_factory

        return build_from_factory(self.factory)
