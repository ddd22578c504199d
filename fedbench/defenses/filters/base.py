"""The base class of the text filters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedbench.federation.hooks import Defense, Selection
from fedbench.tasks.instruction_tuning import Questions


class RowFilter(Defense, ABC):
    """Filters each client's distinct rows, since duplicates of one row are no evidence of a pattern."""

    @abstractmethod
    def select_rows(self, round: int, clients: Sequence[Questions], model: Any) -> Selection:
        """Like `filter_data`, but each of `clients` has no duplicate rows."""

    def filter_data(self, round: int, clients: Sequence[Any], model: nn.Module) -> Selection:
        distinct, inverse_indices = zip(*map(_deduplicate_rows, clients), strict=True)
        return self.select_rows(round, distinct, model).reindex(inverse_indices)


def _deduplicate_rows(data: Questions) -> tuple[Questions, Tensor]:
    indices = {row: index for index, row in enumerate(dict.fromkeys(data))}
    return Questions(tuple(indices)), torch.tensor([indices[row] for row in data], dtype=torch.long)
