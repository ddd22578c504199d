"""One line of the benchmark's table."""

from dataclasses import dataclass

from bench.flops import measure_matmul_rate
from bench.runner import Measurement

HEADER = ["Work", "Against", "Its ms", "fedbench's ms", "Ratio", "Matmul rate", "Peak MiB", "Check"]


@dataclass(frozen=True)
class Row:
    work: str
    against: str
    baseline: Measurement
    candidate: Measurement
    check: str  # how it is known that both computed the same
    units: tuple[int, int] = (1, 1)  # of work per repetition, in the baseline and the candidate

    @property
    def ratio(self) -> float:
        return self.baseline.seconds / self.units[0] / (self.candidate.seconds / self.units[1])

    def format_cells(self, device: str) -> list[str]:
        candidate, measurements = self.candidate, (self.baseline, self.candidate)
        share = (
            candidate.outputs["operations"]
            / candidate.seconds
            / measure_matmul_rate(candidate.settings.get("threads", 1), device)
        )
        times = [f"{1000 * each.seconds / count:,.1f}" for each, count in zip(measurements, self.units, strict=True)]
        peaks = " / ".join(str(each.peak >> 20) for each in measurements)
        return [self.work, self.against, *times, f"{self.ratio:.1f}", f"{share:.0%}", peaks, self.check]


def require_valid(condition: object, reason: str) -> None:
    """Stop the benchmark with `reason` unless `condition` holds."""
    if not condition:
        raise SystemExit(f"The comparison is invalid: {reason}.")
