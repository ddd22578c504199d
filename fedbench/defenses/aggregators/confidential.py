"""The base of aggregators that hide individual updates, and the fixed-point encoding of the cryptographic ones."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedbench.errors import IncompatibleOptionsError, UserError
from fedbench.federation.aggregation import Aggregator
from fedbench.federation.messages import Update


class ConfidentialAggregator(Aggregator):
    """Reveals only the mean, and only if enough clients contribute: the mean of one update is that update.

    Args:
        cohort_size: The number of clients that are sampled for a round.
        min_cohort: The minimum number of updates. A round with fewer is aborted.
    """

    hides_updates = True

    def __init__(self, cohort_size: int, min_cohort: int) -> None:
        check_cohort_size(cohort_size, min_cohort, ", or lower the defense's min_cohort")
        super().__init__()
        self.min_cohort = min_cohort

    def aggregate(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        if len(cohort) < self.min_cohort:
            return None
        mean = self.compute_mean(round, cohort, updates)
        return mean if mean and mean.contributors >= self.min_cohort else None

    def compute_mean(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        """Return the weighted mean of `updates`, which come from members of `cohort`. None aborts the round."""
        return super().aggregate(round, cohort, updates)


class EnclaveAggregator(ConfidentialAggregator):
    """Simulates what a trusted execution environment hides. No enclave is run."""

    allows_steering = False  # attested code sends every client the same model


def check_cohort_size(cohort_size: int, min_cohort: int, remedy: str = "") -> None:
    """Raise an error if `cohort_size` is below `min_cohort`. `remedy` is appended to the error's advice."""
    if cohort_size < min_cohort:
        raise IncompatibleOptionsError(
            f"The defense needs {min_cohort} clients per round and gets {cohort_size}. "
            f"Raise fl.clients or fl.clients_per_round{remedy}."
        )


def encode_update(update: Update, fraction_bits: int, limit: float) -> np.ndarray:
    """Return an int64 vector: `update` times its sample count in fixed point, followed by that count.

    Args:
        update: One client's update.
        fraction_bits: The number of bits after the binary point.
        limit: The exclusive bound on each entry's magnitude, below which the cohort's sum cannot overflow.
    """
    parts = [value.flatten().double().cpu() * _get_scale(value, fraction_bits) for value in update.tensors().values()]
    vector = torch.cat([*parts, torch.ones(1, dtype=torch.float64)]).mul_(update.samples)
    if not torch.linalg.vector_norm(vector, torch.inf) < limit:
        raise UserError("An update is too large for the defense's fixed-point encoding. Lower fl.lr.")
    return vector.round_().long().numpy()


def decode_mean(total: np.ndarray, template: Update, fraction_bits: int, contributors: int) -> Update:
    """Return the weighted mean of the updates that were encoded and summed into `total`.

    Args:
        total: The sum of the results of `encode_update`.
        template: Any of the updates. Only its tensors' names, shapes, dtypes and devices are used.
        fraction_bits: As passed to `encode_update`.
        contributors: The number of updates in the sum.
    """
    sample_count, tensors = int(total[-1]), template.tensors()
    parts = torch.from_numpy(total[:-1]).double().split([value.numel() for value in tensors.values()])
    means = {}
    for part, (name, value) in zip(parts, tensors.items(), strict=True):
        mean = part.reshape(value.shape) / (sample_count * _get_scale(value, fraction_bits))
        means[name] = mean.to(value) if value.is_floating_point() else mean.to(value.device)
    delta, buffers = ({name: means[name] for name in names} for names in (template.delta, template.buffers))
    return Update(delta, buffers, sample_count, contributors=contributors)


def _get_scale(value: Tensor, fraction_bits: int) -> int:
    """Integer buffers are counters, which can be large, so they get no fraction bits."""
    return 2**fraction_bits if value.is_floating_point() else 1
