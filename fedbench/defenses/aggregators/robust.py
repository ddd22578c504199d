"""Byzantine-robust aggregators. None of them weights updates by the sample counts that clients report."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from fedbench.defenses.aggregators.confidential import check_cohort_size
from fedbench.federation.aggregation import Aggregator, compute_weighted_mean
from fedbench.federation.messages import Update


class RobustAggregator(Aggregator, ABC):
    """Holds all of a round's updates in memory and combines them.

    Args:
        cohort_size: The number of clients that are sampled for a round.
        min_cohort: The minimum number of updates. A round with fewer is aborted. With 3, a majority outvotes 1.
        remedy: Appended to the advice in the error for a `cohort_size` below `min_cohort`.
    """

    def __init__(self, cohort_size: int, min_cohort: int = 3, remedy: str = "") -> None:
        check_cohort_size(cohort_size, min_cohort, remedy)
        super().__init__()
        self.min_cohort = min_cohort

    def aggregate(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        received = [self._record_upload(update) for update in updates]
        return self.combine_updates(received) if len(received) >= self.min_cohort else None

    @abstractmethod
    def combine_updates(self, updates: list[Update]) -> Update | None:
        """Return the aggregate of `updates`, of which there are at least `min_cohort`."""


class Krum(RobustAggregator):
    """Krum and Multi-Krum (Blanchard et al., NeurIPS 2017): select the updates closest to their nearest neighbors.

    Args:
        cohort_size: The number of clients that are sampled for a round.
        malicious: The number of malicious clients to tolerate in a round.
        keep: The number of updates to select and average.
    """

    def __init__(self, cohort_size: int, malicious: int, keep: int) -> None:
        min_cohort = max(2 * malicious + 3, malicious + keep)
        super().__init__(cohort_size, min_cohort, ", or lower defense.krum.malicious or defense.krum.keep")
        self.malicious = malicious
        self.keep = keep

    def combine_updates(self, updates: list[Update]) -> Update | None:
        layers = (torch.stack([update.delta[name].flatten() for update in updates]) for name in updates[0].delta)
        distances = torch.stack([torch.cdist(layer, layer).square() for layer in map(torch.Tensor.double, layers)])
        nearest = distances.sum(0).fill_diagonal_(torch.inf).topk(len(updates) - self.malicious - 2, largest=False)
        selected = nearest.values.sum(1).argsort(stable=True)[: self.keep]
        return compute_unweighted_mean([updates[index] for index in selected.tolist()])


class Median(RobustAggregator):
    """The coordinate-wise median (Yin et al., ICML 2018). The arguments are those of `RobustAggregator`."""

    def combine_updates(self, updates: list[Update]) -> Update | None:
        return _compute_trimmed_mean(updates, (len(updates) - 1) // 2)


class TrimmedMean(RobustAggregator):
    """The coordinate-wise trimmed mean (Yin et al., ICML 2018).

    Args:
        cohort_size: The number of clients that are sampled for a round.
        trim: The fraction of values to discard at each end, rounded down.
    """

    def __init__(self, cohort_size: int, trim: float) -> None:
        # With fewer than 1 / trim clients, no value would be discarded.
        super().__init__(cohort_size, math.ceil(round(1 / trim, 6)), ", or raise defense.trimmed_mean.trim")
        self.trim = trim

    def combine_updates(self, updates: list[Update]) -> Update | None:
        return _compute_trimmed_mean(updates, math.floor(round(self.trim * len(updates), 6)))


def compute_unweighted_mean(updates: Sequence[Update]) -> Update | None:
    """Average `updates` with equal weights. The result still has their total sample count."""
    mean = compute_weighted_mean(replace(update, samples=1) for update in updates)
    return mean and replace(mean, samples=sum(update.samples for update in updates))


def _compute_trimmed_mean(updates: list[Update], trim_count: int) -> Update:
    tensors, means = [update.tensors() for update in updates], {}
    for name in tensors[0]:
        values = torch.stack([client_tensors[name] for client_tensors in tensors]).sort(0).values
        values = values[trim_count : len(updates) - trim_count]
        means[name] = (values if values.is_floating_point() else values.double()).mean(0)
    delta, buffers = ({name: means[name] for name in names} for names in (updates[0].delta, updates[0].buffers))
    return Update(delta, buffers, sum(update.samples for update in updates), contributors=len(updates))
