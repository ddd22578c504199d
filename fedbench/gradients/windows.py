"""The sliding windows of a convolution or a pooling layer, as a table of input positions."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedbench._internal.interception import Size, to_pair


@dataclass(frozen=True, eq=False)
class Windows:
    """The input position that each kernel tap reads at each output position.

    Kernel rows and columns that read only padding are omitted: on a 1 x 1 feature map, eight taps of nine.

    Attributes:
        indices: Output positions x taps. The index one past the last input position stands for padding.
        output_size: The output's height and width.
        rows: The kernel rows that are kept.
        columns: The kernel columns that are kept.
        is_padded: Whether any tap reads padding.
    """

    indices: Tensor
    output_size: tuple[int, int]
    rows: slice
    columns: slice
    is_padded: bool

    def gather_patches(self, maps: Tensor, padding: float = 0.0) -> Tensor:
        """Convert N x C x H x W `maps` to N x positions x taps x C, with the value `padding` outside them."""
        if self.indices.numel() == 1 == maps.shape[2] * maps.shape[3] and not self.is_padded:
            return maps.reshape(len(maps), 1, 1, -1)
        flat = maps.flatten(2).transpose(1, 2)
        flat = pad(flat, (0, 0, 0, 1), value=padding) if self.is_padded else flat
        return flat.contiguous().index_select(1, self.indices.flatten()).unflatten(1, self.indices.shape)

    def flatten_kernel(self, kernel: Tensor) -> Tensor:
        """Convert `kernel`, a convolution's weight or its gradient, to output channels x (taps * input channels)."""
        return kernel[..., self.rows, self.columns].permute(0, 2, 3, 1).flatten(1)

    def unroll_kernel(self, kernel: Tensor, pixel_count: int) -> Tensor:
        """Convert `kernel` to the dense matrix (positions * output channels) x (`pixel_count` * input channels)."""
        selectors = one_hot(self.indices, pixel_count + 1)[..., :pixel_count].to(kernel)
        by_tap = self.flatten_kernel(kernel).unflatten(1, (self.indices.shape[1], -1))
        return torch.einsum("ptq,otc->poqc", selectors, by_tap).flatten(2).flatten(0, 1)

    def to_feature_maps(self, rows: Tensor) -> Tensor:
        """Convert `rows`, one per image and output position, to N x C x H x W."""
        return rows.reshape(-1, *self.output_size, rows.shape[-1]).permute(0, 3, 1, 2)


def get_windows(maps: Tensor, kernel_size: Size, stride: Size, padding: Size, dilation: Size) -> Windows:
    """Return the cached windows over N x C x H x W `maps`. The other arguments are those of `nn.Conv2d`."""
    pairs = map(to_pair, (maps.shape[2:], kernel_size, stride, padding, dilation))
    return _build_windows(maps.device, *zip(*pairs, strict=True))


@lru_cache(maxsize=256)
def _build_windows(device: torch.device, vertical: tuple[int, ...], horizontal: tuple[int, ...]) -> Windows:
    (rows, kept_rows), (columns, kept_columns) = _index_axis(*vertical), _index_axis(*horizontal)
    rows, columns, height, width = rows[:, None, :, None], columns[None, :, None, :], vertical[0], horizontal[0]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = (rows * width + columns).where(is_inside, height * width)
    output_size = (indices.shape[0], indices.shape[1])
    indices = indices.flatten(2).flatten(0, 1).to(device)
    return Windows(indices, output_size, kept_rows, kept_columns, not is_inside.all())


def _index_axis(length: int, kernel_size: int, stride: int, padding: int, dilation: int) -> tuple[Tensor, slice]:
    starts = torch.arange(-padding, length + padding - dilation * (kernel_size - 1), stride)
    indices = starts[:, None] + dilation * torch.arange(kernel_size)
    used = ((indices >= 0) & (indices < length)).any(0).nonzero()
    kept = slice(int(used.min()), int(used.max()) + 1) if len(used) else slice(0, kernel_size)
    return indices[:, kept], kept
