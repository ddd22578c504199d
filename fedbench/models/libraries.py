"""Image classifiers from torchvision and timm."""

from difflib import get_close_matches
from typing import Any

from torch import nn
from torchvision import models

from fedbench.errors import UserError, require_extra

PRETRAINED_CLASS_COUNT = 1000
AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


def build_torchvision(name: str, pretrained: bool, class_count: int, options: dict[str, Any]) -> nn.Module:
    """Build one of torchvision's classifiers.

    Args:
        name: The model's name in the library.
        pretrained: Whether to load its default weights.
        class_count: The number of outputs. A pretrained output layer of another size is replaced.
        options: Keyword arguments for the model's constructor.
    """
    if name not in (known_names := models.list_models(models)):
        nearest = ", ".join(get_close_matches(name, known_names, cutoff=0))
        raise UserError(f"model.name={name} is not one of torchvision's classifiers. The nearest are {nearest}.")
    arguments = {"weights": "DEFAULT"} if pretrained else {"num_classes": class_count}
    try:
        network = models.get_model(name, **arguments | options)
    except OSError as error:
        raise UserError(f"Could not download torchvision's weights for {name}: {error}. Try model=timm.") from error
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"torchvision cannot build {name} with model.options={options}: {error}") from error

    for head in AUXILIARY_HEADS.get(name, ()):  # with them, the output in training mode is a tuple
        setattr(network, head, None)
        network.aux_logits = False
    if pretrained and class_count != PRETRAINED_CLASS_COUNT:
        _replace_head(network, class_count)
    if not pretrained and isinstance(network, models.VisionTransformer):
        network.heads.head.reset_parameters()  # torchvision zeroes it, which makes every other gradient zero
    return network


def build_cifar_resnet18(class_count: int) -> nn.Module:
    """Build the CIFAR variant of ResNet-18, with `class_count` outputs: a 3 x 3 stem of stride 1 and no max pooling."""
    network = models.resnet18(num_classes=class_count)
    network.conv1 = nn.Conv2d(3, network.conv1.out_channels, kernel_size=3, padding=1, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out", nonlinearity="relu")  # as in the other convolutions
    network.maxpool = nn.Identity()
    return network


def get_torchvision_normalization(name: str) -> tuple[list[float], list[float]]:
    """Return the input mean and standard deviation of the default weights of the model `name`."""
    preset = models.get_model_weights(name).DEFAULT.transforms()
    return preset.mean, preset.std


def build_small_vit(shape: tuple[int, ...], class_count: int, patch_size: int, **options: int) -> nn.Module:
    """Build a vision transformer.

    Args:
        shape: An image's channels, height and width.
        class_count: The number of outputs.
        patch_size: The side length of a patch.
        options: Further keyword arguments for torchvision's `VisionTransformer`.
    """
    _, height, width = shape
    if height != width or height % patch_size:
        raise UserError(
            f"model=small_vit needs square images whose side is a multiple of model.patch={patch_size}, "
            f"not {height} x {width}."
        )
    network = models.VisionTransformer(height, patch_size, num_classes=class_count, **options)
    network.heads.head.reset_parameters()  # as in build_torchvision
    return network


def build_timm(name: str, pretrained: bool, class_count: int, options: dict[str, Any]) -> nn.Module:
    """Build one of timm's classifiers. The arguments are those of `build_torchvision`."""
    with require_extra("hub", "model=timm"):
        import timm

    name = name.removeprefix("timm/")  # the prefix of its ID on the Hugging Face hub
    if not timm.is_model(name):
        nearest = ", ".join(get_close_matches(name, timm.list_models(), cutoff=0))
        raise UserError(f"model.name={name} is not one of timm's models. The nearest are {nearest}.")
    try:
        return timm.create_model(name, pretrained, num_classes=class_count, **options)
    except OSError as error:
        raise UserError(f"Could not download timm's weights for {name}: {error}") from error
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build model.name={name} with model.options={options}: {error}") from error


def _replace_head(network: nn.Module, class_count: int) -> None:
    name, old_head = [pair for pair in network.named_modules() if isinstance(pair[1], nn.Linear | nn.Conv2d)][-1]
    width = old_head.get_parameter("weight").shape[1]
    is_dense = isinstance(old_head, nn.Linear)  # SqueezeNet ends in a convolution
    network.set_submodule(name, nn.Linear(width, class_count) if is_dense else nn.Conv2d(width, class_count, 1))
