"""Winograd's F(4 x 4, 3 x 3) convolution, which needs a quarter of the multiplications of a direct one.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE_SIZE, PATCH_SIZE = 4, 6  # the side of an output tile, and of the input patch that determines it
MIN_CHANNELS = 128  # with fewer, the transforms cost more than they save
MIN_TILE_COUNT = 16  # with fewer, reading the fourfold larger kernel dominates
MAX_CHUNK_VALUES = 300_000  # of the transformed input at a time, so that it stays in the CPU cache

# fmt: off
INPUT_TRANSFORM = torch.tensor([
    [4,  0, -5,  0, 1, 0],
    [0, -4, -4,  1, 1, 0],
    [0,  4, -4, -1, 1, 0],
    [0, -2, -1,  2, 1, 0],
    [0,  2, -1, -2, 1, 0],
    [0,  4,  0, -5, 0, 1],
])
KERNEL_TRANSFORM = torch.tensor(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float64
) / 24
OUTPUT_TRANSFORM = torch.tensor([
    [1, 1,  1, 1,  1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1,  1, 4,  4, 0],
    [0, 1, -1, 8, -8, 1],
])
# fmt: on


def is_winograd_faster(maps: Tensor, kernel: Tensor) -> bool:
    """Whether `WinogradConvolution` supports `maps` and `kernel`, and is faster for them than `torch.conv2d`."""
    count, _, height, width = maps.shape
    is_supported = kernel.shape[2:] == (3, 3) and height % TILE_SIZE == width % TILE_SIZE == 0
    is_large = min(kernel.shape[:2]) >= MIN_CHANNELS and count * height * width >= MIN_TILE_COUNT * TILE_SIZE**2
    is_precise = maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_supported and is_large and maps.is_cpu and is_precise


def transform_kernel(kernel: Tensor) -> Tensor:
    """Convert the 3 x 3 `kernel` of a convolution to 36 x input channels x output channels."""
    taps = kernel.permute(2, 3, 1, 0).flatten(0, 1)
    return torch.tensordot(_expand_transform(KERNEL_TRANSFORM, kernel), taps, dims=1)


class WinogradConvolution(torch.autograd.Function):
    """`apply(maps, kernel, transform_kernel(kernel))` convolves with stride 1 and padding 1. `kernel` is a constant."""

    @staticmethod
    def forward(context: Any, maps: Tensor, kernel: Tensor, transformed_kernel: Tensor) -> Tensor:
        context.kernel = kernel
        count, _, height, width = maps.shape
        output = torch.empty(count, len(kernel), height, width, dtype=maps.dtype, memory_format=torch.channels_last)
        values_per_image = maps[0].numel() * PATCH_SIZE**2 // TILE_SIZE**2
        chunk_size = max(max(MAX_CHUNK_VALUES, transformed_kernel.numel()) // values_per_image, 1)
        for inputs, outputs in zip(maps.split(chunk_size), output.split(chunk_size), strict=True):
            _convolve_chunk(inputs.permute(0, 2, 3, 1), transformed_kernel, outputs.permute(0, 2, 3, 1))
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return torch.conv_transpose2d(upstream, context.kernel, padding=1), None, None


def _convolve_chunk(inputs: Tensor, transformed_kernel: Tensor, outputs: Tensor) -> None:
    """Write the convolution of `inputs` to `outputs`. Both are N x H x W x C."""
    patches = pad(inputs, (0, 0, 1, 1, 1, 1)).unfold(1, PATCH_SIZE, TILE_SIZE).unfold(2, PATCH_SIZE, TILE_SIZE)
    spectra = _expand_transform(INPUT_TRANSFORM, inputs) @ patches.permute(4, 5, 0, 1, 2, 3).reshape(PATCH_SIZE**2, -1)
    products = torch.bmm(spectra.view(PATCH_SIZE**2, -1, inputs.shape[3]), transformed_kernel)
    tiles = _expand_transform(OUTPUT_TRANSFORM, inputs) @ products.flatten(1)
    destination = outputs.unflatten(2, (-1, TILE_SIZE)).unflatten(1, (-1, TILE_SIZE)).permute(2, 4, 0, 1, 3, 5)
    destination.copy_(tiles.view(destination.shape))


def _expand_transform(transform: Tensor, like: Tensor) -> Tensor:
    """Return the matrix that applies `transform` to both axes of a flattened square, in the dtype of `like`."""
    return torch.kron(transform, transform).to(like)
