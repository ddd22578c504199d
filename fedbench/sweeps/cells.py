"""The runs of one attack under one defense, aggregated over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from fedbench.evaluation.metric import Metric, estimate_mean
from fedbench.evaluation.metric_specs import MetricSpec, Role, find_spec
from fedbench.evaluation.verdict import decide_pooled_verdict
from fedbench.sweeps.leakage import compute_leakage, read_specs
from fedbench.sweeps.runs import Run, group_by
from fedbench.sweeps.scopes import get_scope, get_verdict

HARM_VERDICTS = ("leaks", "compromised")


@dataclass
class Cell:
    """One cell of the table of attacks by defenses.

    Attributes:
        attack: The attack's label.
        defense: The defense's label.
        runs: Its runs, of any status.
        works_undefended: Whether the attack succeeds with `defense=none`.
        fails_undefended: Whether it is inconclusive there. Both are false if it has no finished run there.
    """

    attack: str
    defense: str
    runs: list[Run]
    works_undefended: bool = False
    fails_undefended: bool = False

    @cached_property
    def finished_runs(self) -> list[Run]:
        """One run per seed, since a repeated job is not an independent sample."""
        return list({run.seed: run for run in self.runs if run.status == "ok"}.values())

    @cached_property
    def failure_count(self) -> int:
        return len({run.seed for run in self.runs if run.status == "failed"} - {run.seed for run in self.finished_runs})

    @cached_property
    def harm_count(self) -> int:
        return sum(run.outcome["verdict"] in HARM_VERDICTS for run in self.finished_runs)

    @cached_property
    def leak(self) -> str | None:
        """The kind of leak for which this is the strongest attack. None for a baseline."""
        leaks = [get_scope(run).leak for run in self.finished_runs]
        return leaks[0] if leaks and all(leaks) else None

    @cached_property
    def limitation(self) -> str | None:
        """Why this attack's failure under this defense excludes no leak, if its scope says so."""
        return next(filter(None, (get_scope(run).limitation for run in self.finished_runs)), None)

    @cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.finished_runs for name in run.metrics))

    @cached_property
    def specs(self) -> dict[str, MetricSpec]:
        """The specs of `metric_names`, in order of precedence."""
        return read_specs(*(run.outcome for run in self.finished_runs))

    def get_metric(self, name: str) -> Metric:
        """Return the mean of the metric `name` over seeds. A single seed keeps its own interval."""
        metrics = [Metric(**run.metrics[name]) for run in self.finished_runs if name in run.metrics]
        metrics = [metric for metric in metrics if metric.value is not None]
        if len(metrics) == 1:
            return metrics[0]
        controls = [metric.control for metric in metrics if metric.control is not None]
        return estimate_mean([metric.value or 0.0 for metric in metrics], fmean(controls) if controls else None)

    def find_metric(self, role: Role) -> Metric:
        """Return the first metric that has `role`, or an empty one."""
        spec = find_spec(self.specs, role)
        return self.get_metric(spec.name) if spec else Metric(None, n=0)

    @cached_property
    def accuracy(self) -> Metric:
        """The quality metric. An error rate is subtracted from 1."""
        metric, spec = self.find_metric("quality"), find_spec(self.specs, "quality")
        if spec is None or spec.direction == "higher":
            return metric
        parts = (metric.value, metric.high, metric.low, metric.control)
        value, low, high, control = (None if part is None else 1 - part for part in parts)
        return Metric(value, low, high, metric.n, control)

    @cached_property
    def leakage(self) -> Metric:
        values = [value for run in self.finished_runs if (value := compute_leakage(run.outcome)) is not None]
        mean = estimate_mean(values, 0.0 if values else None)
        return replace(mean, low=mean.low and max(mean.low, 0.0), high=mean.high and min(mean.high, 1.0))

    @cached_property
    def verdict(self) -> str | None:
        """The verdict over all seeds, in which one leak suffices. None if no attack was run."""
        verdicts = {get_verdict(run) for run in self.finished_runs}
        if not self.runs:
            return "not run"
        if not verdicts:
            return "failed" if self.failure_count else "skipped"
        if self.harm_count:
            return next(verdict for verdict in HARM_VERDICTS if verdict in verdicts)
        if verdicts == {None}:
            return None
        if self.failure_count:
            return "inconclusive"
        if verdicts == {"no_leak_found"}:
            return "no_leak_found"
        return decide_pooled_verdict(
            [{name: Metric(**parts) for name, parts in run.metrics.items()} for run in self.finished_runs],
            client_count=self.finished_runs[0].config.get("fl", {}).get("clients"),
            can_exclude_leak=self.works_undefended and not self.limitation,
        )


def build_cells(runs: Sequence[Run]) -> list[Cell]:
    """Group the `runs` of one scenario by attack and defense."""
    groups = group_by(runs, lambda run: (run.get_attack_label(), run.get_defense_label()))
    cells = [Cell(*labels, group) for labels, group in groups.items()]
    undefended = [cell for cell in cells if cell.defense == "none"]
    working = {cell.attack for cell in undefended if cell.verdict in HARM_VERDICTS}
    failing = {cell.attack for cell in undefended if cell.verdict == "inconclusive" and not cell.failure_count}
    return [
        replace(cell, works_undefended=cell.attack in working, fails_undefended=cell.attack in failing)
        for cell in cells
    ]
