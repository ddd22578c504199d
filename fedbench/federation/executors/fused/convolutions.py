"""Convolutions as matrix products over copied windows (im2col)."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbench.federation.executors.fused.trainable_layers import TrainableLayer

MIN_CONTIGUOUS_CHANNELS = 8  # with fewer, windows are copied tap by tap, as one pixel is too short for a fast copy
TRANSFORM_COST = 2  # the relative cost of a multiplication in a transform, whose matrix is small
VECTOR_WIDTH = 16
UNALIGNED_COST = 5  # the relative cost of a product whose output channels are not a multiple of VECTOR_WIDTH


@dataclass
class Convolution(TrainableLayer):
    """The weight of a 2-D convolution over `channels` input channels, with its `kernel`, `stride` and `padding`."""

    channels: int
    kernel: list[int]
    stride: list[int]
    padding: list[int]

    def count_elements(self, batch_size: int) -> int:
        return self._count_copies(batch_size) + self.shape[0] * self._tap_count + super().count_elements(batch_size)

    def estimate_overhead(self, batch_size: int) -> int:
        """Return the cost of copies that torch's kernel avoids at `batch_size`. With one channel it avoids none."""
        return (
            self._count_copies(batch_size)
            * (self.channels > 1)
            * (UNALIGNED_COST if self.shape[0] % VECTOR_WIDTH else 1)
        )

    def _count_copies(self, batch_size: int) -> int:
        return batch_size * math.prod(self.shape[1:]) * self._tap_count

    def forward(self, inputs: Tensor) -> Tensor:
        self._copy_windows(self._pad_maps(inputs), self.kernel[0])
        return self._view_as_maps(torch.bmm(self._patches, self.weights))

    def backward(self, grad: Tensor) -> Tensor:
        return self._crop_padding(self._fold_windows(torch.bmm(grad.flatten(1, 3), self.weights.mT), self.kernel[0]))

    def select_form(self, batch_size: int) -> Convolution:
        """Return this layer or its spectral form, whichever needs fewer multiplications at `batch_size`."""
        (outputs, height, width), (kernel_h, kernel_w) = self.shape, self.kernel
        if self.stride[0] > 1 or self.channels < MIN_CONTIGUOUS_CHANNELS:
            return self
        row = kernel_w * self.channels * outputs
        transforms = (height + kernel_h) * self.channels + height * outputs + kernel_h * row / (batch_size * width)
        if len(_build_transforms(height, kernel_h)[0]) * (row + TRANSFORM_COST * transforms) < height * kernel_h * row:
            return SpectralConvolution(self.shape, self.name, self.channels, self.kernel, self.stride, self.padding)
        return self

    @property
    def _tap_count(self) -> int:
        return math.prod(self.kernel) * self.channels

    def _get_gradient_factors(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        return self._patches.mT, grad.flatten(1, 3)

    def _view_windows(self, maps: Tensor, kernel_h: int) -> Tensor:
        """Clients x H x W x batch x kernel rows x kernel columns x C."""
        return maps.unfold(1, kernel_h, self.stride[0]).unfold(2, self.kernel[1], self.stride[1]).movedim(4, -1)

    def _copy_windows(self, maps: Tensor, kernel_h: int) -> None:
        self._maps_shape = maps.shape
        self._patches = maps  # frees the last step's, whose memory is still in the cache
        if self.channels < MIN_CONTIGUOUS_CHANNELS:
            planes = maps.movedim(4, 1).contiguous().movedim(1, 4)
            by_tap = self._view_windows(planes, kernel_h).permute(0, 4, 5, 6, 1, 2, 3)
            self._patches = by_tap.reshape(len(maps), self._tap_count, -1).mT
        else:
            # Of one image, flattening alone would leave overlapping views, which cannot be written to.
            self._patches = self._view_windows(maps, kernel_h).contiguous().flatten(4).flatten(1, 3)

    def _fold_windows(self, patch_grad: Tensor, kernel_h: int) -> Tensor:
        """Windows overlap, so their taps are added one at a time."""
        map_grad = patch_grad.new_zeros(self._maps_shape)
        windows = self._view_windows(map_grad, kernel_h)
        for targets, sources in zip(windows.unbind(4), patch_grad.view(windows.shape).unbind(4), strict=True):
            for target, source in zip(targets.unbind(4), sources.unbind(4), strict=True):
                target.add_(source)
        return map_grad

    def _pad_maps(self, maps: Tensor) -> Tensor:
        pad_h, pad_w = self.padding
        return pad(maps, (0, 0, 0, 0, pad_w, pad_w, pad_h, pad_h)) if pad_h or pad_w else maps

    def _crop_padding(self, maps: Tensor) -> Tensor:
        pad_h, pad_w = self.padding
        return maps[:, pad_h : maps.shape[1] - pad_h, pad_w : maps.shape[2] - pad_w].contiguous()

    def _view_as_maps(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), *self.shape[1:], -1, self.shape[0])

    def _to_matrix(self, weight: Tensor) -> Tensor:
        return weight.permute(2, 3, 1, 0).contiguous().view(-1, len(weight))

    def _to_parameter_shape(self, weights: Tensor) -> Tensor:
        return weights.view(len(weights), *self.kernel, self.channels, -1).permute(0, 4, 3, 1, 2)


class SpectralConvolution(Convolution):
    """A convolution that multiplies Fourier coefficients along the height, and copies windows only along the width.

    A kernel of 5 rows on an input of 12 rows then takes 17 row products instead of 40.
    """

    def _count_copies(self, batch_size: int) -> int:
        return super()._count_copies(batch_size) // 2

    def load_weight(self, received: Tensor, client_count: int, row_count: int, lr: float) -> None:
        super().load_weight(received, client_count, row_count, lr)
        matrices = _build_transforms(self.shape[1], self.kernel[0])
        self._input_transform, self._kernel_transform, self._output_transform = (
            matrix.to(received).repeat(client_count, 1, 1) for matrix in matrices
        )

    def forward(self, inputs: Tensor) -> Tensor:
        maps = self._pad_maps(inputs)
        spectra = torch.bmm(self._input_transform, maps.flatten(2))
        self._copy_windows(spectra.view(-1, 1, *maps.shape[2:]), 1)
        kernel_rows = self.weights.view(len(maps), self.kernel[0], -1)
        self._kernels = torch.bmm(self._kernel_transform, kernel_rows).view(len(self._patches), -1, self.shape[0])
        return self._view_as_maps(
            torch.bmm(self._output_transform, self._view_by_client(torch.bmm(self._patches, self._kernels)))
        )

    def backward_and_step(self, grad: Tensor, needs_input_grad: bool) -> Tensor:
        spectra = torch.bmm(self._output_transform.mT, grad.flatten(2)).view(len(self._patches), -1, self.shape[0])
        self._apply_gradient(self._kernel_transform.mT, self._view_by_client(torch.bmm(self._patches.mT, spectra)))
        if not needs_input_grad:
            return grad
        spectrum_grad = self._fold_windows(torch.bmm(spectra, self._kernels.mT, out=self._patches), 1)
        return self._crop_padding(
            torch.bmm(self._input_transform.mT, self._view_by_client(spectrum_grad)).unflatten(
                2, spectrum_grad.shape[2:]
            )
        )

    def _view_by_client(self, spectra: Tensor) -> Tensor:
        return spectra.view(*self._input_transform.shape[:2], -1)

    def _to_matrix(self, weight: Tensor) -> Tensor:
        return super()._to_matrix(weight).view(self.kernel[0], -1)


@lru_cache
def _build_transforms(outputs: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return B, G and A with correlate(x, w) = A @ ((B @ x) * (G @ w)). A complex product takes 3 real ones."""
    length = outputs + taps - 1
    terms = []
    for frequency in range(length // 2 + 1):
        angles = 2 * math.pi * frequency / length * torch.arange(length, dtype=torch.float64)
        cos, sin = angles.cos(), angles.sin()
        if 2 * frequency % length:
            terms += [(cos - sin, cos, 2 * (cos - sin)), (cos, sin - cos, -2 * sin), (sin, cos + sin, 2 * cos)]
        else:
            terms.append((cos, cos, cos))
    input_transform, kernel_transform, output_transform = map(torch.stack, zip(*terms, strict=True))
    return input_transform, kernel_transform[:, :taps], output_transform.T[:outputs] / length
