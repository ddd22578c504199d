"""Schemas of the speech models. Calling one with the shape (bands,) and a symbol count builds the recognizer."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedbench.settings import BelowOne, OnSpeech

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fedbench.models.whisper import WhisperRecognizer
    from fedbench.tasks.speech import Speech


class Ctc(OnSpeech):
    """A `CtcRecognizer` with `layers` blocks. The other fields are its arguments."""

    width: Annotated[int, Field(gt=0, multiple_of=2)]
    layers: PositiveInt
    stride: PositiveInt = 5
    dropout: BelowOne = 0.0
    stretch: BelowOne = 0.2

    @abstractmethod
    def build_block(self) -> nn.Module:
        """Build one residual block."""

    def __call__(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        from fedbench.models.recognizers import CtcRecognizer

        blocks = [self.build_block() for _ in range(self.layers)]
        return CtcRecognizer(
            shape[0], classes, blocks, width=self.width, stride=self.stride, dropout=self.dropout, stretch=self.stretch
        )


class ConvolutionalCtc(Ctc):
    """A recognizer whose blocks are convolutions of size `kernel`."""

    kernel: PositiveInt = 3

    def build_block(self) -> nn.Module:
        from fedbench.models.recognizers import ConvolutionBlock

        return ConvolutionBlock(self.width, self.kernel)


class RecurrentCtc(Ctc):
    """A recognizer whose blocks are bidirectional layers of type `cell`."""

    cell: Literal["lstm", "gru"]

    def build_block(self) -> nn.Module:
        from torch import nn

        from fedbench.models.recognizers import BidirectionalBlock

        return BidirectionalBlock(nn.LSTM if self.cell == "lstm" else nn.GRU, self.width)


class Whisper(OnSpeech):
    """A pretrained Whisper model to fine-tune. conf/model/whisper_tiny.yaml describes each field."""

    name: str
    frozen_layers: NonNegativeInt
    language: str
    # Cache keys hold the repr. These two do not affect the model, so a run that differs in them does not train again.
    save: bool = Field(default=False, repr=False)
    suggested: dict[str, int | float] = Field(default_factory=dict, repr=False)

    def __call__(self, shape: tuple[int, ...] = (), classes: int = 0) -> WhisperRecognizer:
        from fedbench.models.whisper_loading import load_whisper

        return load_whisper(self.name, self.frozen_layers, self.language)

    def build_state_loader(self, cache: Path, device: torch.device) -> Callable[[Speech], Speech]:
        """Return a function that adds the frozen layers' output, computed on `device` and stored in `cache`."""
        from fedbench.models.whisper_loading import build_state_loader

        return build_state_loader(self().to(device), cache)
