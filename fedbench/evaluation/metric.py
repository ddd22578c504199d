"""Estimates with 95% confidence intervals. Each function's `control` is stored in the `Metric` that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, isfinite, isnan
from statistics import NormalDist, fmean, median, stdev

from scipy.special import bdtr, stdtrit

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Metric:
    """A measurement. A part that could not be computed is None, never NaN.

    Attributes:
        value: The estimate.
        low: The lower bound of its 95% confidence interval.
        high: The upper bound.
        n: The number of independent samples.
        control: The value to compare with, usually that of the same method without the information that leaks.
    """

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int = 1
    control: float | None = None

    def __post_init__(self) -> None:
        for name in ("value", "low", "high", "control"):
            if (part := getattr(self, name)) is not None and isnan(part):
                object.__setattr__(self, name, None)


def estimate_rate(value: float, n: int, control: float | None = None) -> Metric:
    """Return `value`, a mean of `n` samples in [0, 1], with Wilson's interval, conservative unless all are 0 or 1."""
    if n < 2 or isnan(value):
        return Metric(value, n=n, control=control)
    center = (value + Z_95**2 / (2 * n)) / (1 + Z_95**2 / n)
    radius = Z_95 * (value * (1 - value) / n + Z_95**2 / (4 * n**2)) ** 0.5 / (1 + Z_95**2 / n)
    return Metric(value, max(min(center - radius, value), 0), min(max(center + radius, value), 1), n, control)


def estimate_mean(values: Sequence[float], control: float | None = None) -> Metric:
    """Return the mean of the independent `values`, with Student's interval."""
    n = len(values)
    if not all(map(isfinite, values)):
        return Metric(None, n=n, control=control)
    if n < 2:
        return Metric(values[0] if values else None, n=n, control=control)
    center, radius = fmean(values), float(stdtrit(n - 1, 0.975)) * stdev(values) / n**0.5
    return Metric(center, center - radius, center + radius, n, control)


def estimate_median(values: Sequence[float], control: float | None = None) -> Metric:
    """Return the median of the independent `values`. Its interval, of order statistics, needs at least six values."""
    ordered, n = sorted(values), len(values)
    if not n or any(map(isnan, values)):
        return Metric(None, n=n, control=control)
    tail_count = sum(bdtr(count, n, 0.5) <= 0.025 for count in range(n))
    low, high = (ordered[tail_count - 1], ordered[-tail_count]) if tail_count else (None, None)
    return Metric(median(ordered), low, high, n, control)


def estimate_rate_from_values(values: Sequence[float], control: Sequence[float] = ()) -> Metric:
    """Return `estimate_rate` of the mean of `values`, with the mean of `control` as its control."""
    if not values:
        return Metric(None, n=0)
    return estimate_rate(fmean(values), len(values), fmean(control) if control else None)


def estimate_f1(predicted: Sequence[bool], actual: Sequence[bool]) -> Metric:
    """Return the F1 of `predicted` against `actual`. F1 is monotonic in the Jaccard index, whose interval it takes."""
    jaccard = estimate_rate_from_values([all(pair) for pair in zip(predicted, actual, strict=True) if any(pair)])
    value, low, high = (part and 2 * part / (1 + part) for part in (jaccard.value, jaccard.low, jaccard.high))
    return Metric(value, low, high, jaccard.n)


def estimate_ratio(values: Sequence[float], references: Sequence[float]) -> Metric:
    """Return the ratio of the means of the paired `values` and `references`, with an interval by the delta method."""
    if not all(map(isfinite, [*values, *references])) or not sum(references):
        return Metric(None, n=len(values), control=1.0)
    scale = fmean(references)
    center = fmean(values) / scale
    pairs = zip(values, references, strict=True)
    return estimate_mean([center + (value - center * reference) / scale for value, reference in pairs], 1.0)


def estimate_rate_difference(first: Metric, second: Metric) -> Metric:
    """Return the rate `first` minus `second`, with Newcombe's interval, which has width when all samples agree."""
    if first.value is None or second.value is None:
        return Metric(None, n=first.n, control=0.0)
    difference = first.value - second.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return Metric(difference, n=first.n, control=0.0)
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Metric(difference, difference - below, difference + above, first.n, 0.0)
