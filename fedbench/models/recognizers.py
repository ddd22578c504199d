"""CTC speech recognizers. Padding a recording never changes its output."""

from collections.abc import Sequence

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, pad

from fedbench.tasks.speech import Batch, compute_ctc_losses


class CtcRecognizer(LightningModule):
    """Stacks frames into steps, and passes them through residual blocks to a softmax over the symbols.

    Args:
        bands: The number of features per frame.
        symbols: The number of output symbols, including the blank.
        blocks: Modules that map the hidden states and a mask of the unpadded steps to a residual.
        width: The hidden size.
        stride: The number of frames per step.
        dropout: The dropout probability of each residual.
        stretch: The maximum relative change of tempo during training.
    """

    def __init__(
        self,
        bands: int,
        symbols: int,
        blocks: Sequence[nn.Module],
        *,
        width: int,
        stride: int,
        dropout: float,
        stretch: float,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.stretch = stretch
        self.stem = nn.Linear(2 * stride * bands, width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.blocks = nn.ModuleList(blocks)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, symbols)

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return log-probabilities and step counts for padded `features`, whose true lengths are `frames`."""
        steps = frames.add(self.stride - 1).div(self.stride, rounding_mode="floor")
        end_padding = int(steps.max()) * self.stride - features.shape[1]
        left_padding = self.stride // 2
        padded = pad(features, (0, 0, left_padding, self.stride - left_padding + end_padding))
        windows = padded.unfold(1, 2 * self.stride, self.stride).transpose(2, 3).flatten(2)
        hidden = gelu(self.stem(windows))
        mask = (torch.arange(hidden.shape[1]) < steps[:, None]).to(hidden.device)[..., None]
        for block in self.blocks:
            hidden = hidden + self.dropout(block(self.norm(hidden) * mask, mask))
        return self.head(self.norm(hidden)).log_softmax(-1), steps

    def training_step(self, batch: Batch) -> Tensor:
        features, frames = batch.features, batch.frame_counts
        if self.training and self.stretch:
            # Tempo augmentation keeps the model from memorizing its few sentences by their timing.
            length = max(round(features.shape[1] * (1 + self.stretch * (2 * torch.rand(()).item() - 1))), 1)
            frames = (frames * length / features.shape[1]).round().long().clamp(1, length)
            features = interpolate(features.mT, length, mode="linear").mT
        output, steps = self(features, frames)
        return compute_ctc_losses(output, steps, batch).mean()

    def extra_repr(self) -> str:
        return f"stride={self.stride}, stretch={self.stretch}"


class ConvolutionBlock(nn.Module):
    """A convolution over time with `width` channels and size `kernel`, followed by GELU."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, (1, kernel), padding="same")

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        # As an image of one row, the steps are already in the channels-last layout that is fastest.
        return gelu(self.convolution(hidden[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0])


class BidirectionalBlock(nn.Module):
    """A bidirectional `cell` layer with `width` channels. Packed sequences are several times slower on a CPU."""

    def __init__(self, cell: type[nn.LSTM | nn.GRU], width: int) -> None:
        super().__init__()
        self.onward, self.backward = (cell(width, width // 2, batch_first=True) for _ in range(2))

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        step = torch.arange(hidden.shape[1], device=hidden.device)[:, None]
        reversal = torch.where(mask, mask.sum(1, keepdim=True) - 1 - step, step)
        backward = self.backward(hidden.take_along_dim(reversal, 1))[0].take_along_dim(reversal, 1)
        return torch.cat([self.onward(hidden)[0], backward], -1)
