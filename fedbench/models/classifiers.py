"""Small image classifiers that need only torch."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedbench.errors import UserError

LENET_WIDTH, LENET_KERNEL, LENET_STRIDES = 12, 5, (2, 2, 1)


class CenterInput(nn.Module):
    """Maps pixel values from [0, 1] to [-1, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return images * 2 - 1


def build_classifier(
    shape: tuple[int, ...],
    class_count: int,
    *,
    channels: Sequence[int],
    strides: Sequence[int],
    kernel: int,
    padded: bool,
    pool: bool,
    batch_norm: bool,
    hidden: Sequence[int],
    negative_slope: float,
) -> nn.Module:
    """Build a stack of convolutions, which may be empty, followed by dense layers.

    Args:
        shape: An image's channels, height and width.
        class_count: The number of outputs.
        channels: The output channels of each convolution.
        strides: The stride of each convolution.
        kernel: The convolutions' kernel size.
        padded: Whether convolutions pad their input by half the kernel size.
        pool: Whether 2 x 2 max pooling follows each convolution.
        batch_norm: Whether batch normalization follows each convolution.
        hidden: The width of each hidden dense layer.
        negative_slope: The slope of the leaky ReLU activations. 0 gives ReLU.
    """
    build_activation = partial(nn.LeakyReLU, negative_slope) if negative_slope else nn.ReLU
    model, width = nn.Sequential(CenterInput()), shape[0]
    for out_channels, stride in zip(channels, strides, strict=True):
        model.append(nn.Conv2d(width, out_channels, kernel, stride, kernel // 2 if padded else 0))
        if batch_norm:
            model.append(nn.BatchNorm2d(out_channels))
        if pool:
            model.append(nn.MaxPool2d(2))
        model.append(build_activation())
        width = out_channels
    model.append(nn.Flatten())
    try:
        width = model.eval()(torch.zeros(1, *shape)).shape[1]
    except RuntimeError as error:
        raise UserError(f"The model's convolutions leave nothing of a {shape} image. Use fewer.") from error
    for out_features in hidden:
        model.extend([nn.Linear(width, out_features), build_activation()])
        width = out_features
    model.append(nn.Linear(width, class_count))

    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            # The smaller gain of the last layer keeps the initial predictions near uniform.
            nn.init.kaiming_normal_(
                layer.weight, negative_slope, nonlinearity="linear" if layer is model[-1] else "leaky_relu"
            )
            nn.init.zeros_(layer.bias)
    return model.train().to(memory_format=torch.channels_last)


def build_lenet(shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build the sigmoid LeNet of Zhu et al. (NeurIPS 2019) for images of `shape`, with `class_count` outputs."""
    channels, *sides = shape
    body = nn.Sequential()
    for stride in LENET_STRIDES:
        body.extend([nn.Conv2d(channels, LENET_WIDTH, LENET_KERNEL, stride, LENET_KERNEL // 2), nn.Sigmoid()])
        channels, sides = LENET_WIDTH, [math.ceil(side / stride) for side in sides]
    # The layers are named as in the authors' code, so that its checkpoints load.
    head = nn.Sequential(nn.Linear(LENET_WIDTH * math.prod(sides), class_count))
    network = nn.Sequential(OrderedDict(body=body, flatten=nn.Flatten(), fc=head))
    for parameter in network.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return network
