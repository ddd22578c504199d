"""The interface between the round loop and a learning problem."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from fedbench.settings import Modality


class Examples(Protocol):
    """One party's data. Only its task reads the contents."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Tensor) -> Self: ...

    def to(self, device: torch.device) -> Self:
        """Return the examples on `device`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The fixed dimensions of one input, which a model is built for."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the concatenation of `parts`."""


class Task(Protocol):
    """A learning problem. Training needs only `batches`, `loss` and `evaluate`; a subclass inherits the defaults.

    Attributes:
        input_type: The kind of input, or None if it is none of those that fedbench knows.
    """

    input_type: ClassVar[Modality | None] = None

    def batches(self, data: Any, order: Tensor, size: int) -> Iterator[Any]:
        """Yield one epoch's batches of at most `size` examples, over the indices of `data` in `order`."""
        return (data[indices] for indices in order.split(size))

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the training loss of `model` on `batch`, a scalar."""

    def compute_per_example_loss(self, model: nn.Module, data: Any) -> Tensor:
        """Return the differentiable loss of `model`, in its current mode, on each example of `data`, in order.

        The default calls `loss` on one example at a time. The built-in tasks run all of `data` as one batch.
        """
        batches = (next(self.batches(data, index, 1)) for index in torch.arange(len(data)).split(1))
        return torch.stack([self.loss(model, batch) for batch in batches])

    @abstractmethod
    def evaluate(self, model: nn.Module, data: Any) -> dict[str, Tensor]:
        """Return each quality metric of `model`, by name, with one value per independent sample of `data`."""
