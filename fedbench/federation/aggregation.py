"""Combining a cohort's updates."""

from collections.abc import Iterable, Sequence

import torch

from fedbench.federation.messages import Update, Weights


def compute_weighted_mean(updates: Iterable[Update]) -> Update | None:
    """Return the mean of `updates` by sample count, or None if there are none. It holds one update at a time."""
    delta: Weights = {}
    buffers: Weights = {}
    samples = contributors = 0
    for update in updates:
        for totals, tensors in ((delta, update.delta), (buffers, update.buffers)):
            for name, value in tensors.items():
                if name not in totals:
                    min_dtype = torch.float32 if value.is_floating_point() else torch.float64
                    totals[name] = torch.zeros_like(value, dtype=torch.promote_types(value.dtype, min_dtype))
                totals[name].add_(value, alpha=update.samples)
        samples += update.samples
        contributors += update.contributors
    if not samples:
        return None
    for total in (delta | buffers).values():
        total.div_(samples)
    return Update(delta, buffers, samples, contributors=contributors)


class Aggregator:
    """The weighted mean. A defense may replace it with a subclass.

    Attributes:
        hides_updates: Whether the server sees only the aggregate.
        allows_steering: Whether the server can choose which model each client gets.
        bytes_sent: The total size of the clients' uploads.
    """

    hides_updates = False
    allows_steering = True

    def __init__(self) -> None:
        self.bytes_sent = 0

    def announce(self, weights: Weights) -> None:
        """Receive the `weights` that the server sent out. It is called before each `aggregate`."""

    def aggregate(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        """Combine the `updates` of the clients in `cohort` that responded in `round`. None aborts the exchange."""
        return compute_weighted_mean(map(self._record_upload, updates))

    def _record_upload(self, update: Update) -> Update:
        self.bytes_sent += update.contributors * sum(value.nbytes for value in update.tensors().values())
        return update

    def state_dict(self) -> dict[str, int]:
        return {"bytes_sent": self.bytes_sent}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.bytes_sent = state["bytes_sent"]
