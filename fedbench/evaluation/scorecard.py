"""The input and the output of an evaluator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from fedbench._internal.random_streams import Streams
from fedbench.attacks.findings import Curves
from fedbench.attacks.scope import Scope
from fedbench.data.population import Population
from fedbench.evaluation.figures import Plot, Table
from fedbench.evaluation.metric import Metric
from fedbench.evaluation.metric_specs import MetricSpec
from fedbench.evaluation.verdict import Verdict


@dataclass(frozen=True)
class Originals:
    """The `images` from which an update was computed, and their `labels` if they are known."""

    images: Tensor
    labels: Tensor | None


@dataclass(frozen=True)
class GroundTruth:
    """What an evaluator may see and an attack may not.

    Attributes:
        population: All parties' data, the victim and the member IDs.
        senders: The sender of each anonymous update, by round and index.
        streams: The evaluation's random streams.
        cache: The cache directory.
        originals: Returns the images behind the update with a round and index. None for a capture without `fl.truth`.
        history: The federation's measurements, one dictionary per round.
        undefended: Trains on the same clients' data with no defense. None if there was no defense.
        scope: What the attack declares that it can exclude. Without one, no leak is excluded.
        model: The final model, of which the attack had only a copy.
    """

    population: Population
    senders: dict[int, list[int | None]]
    streams: Streams
    cache: Path
    originals: Callable[[int, int], Originals | None] = lambda round, index: None
    history: Sequence[dict[str, float]] = ()
    undefended: Callable[[], nn.Module] | None = None
    scope: Scope | None = None
    model: nn.Module | None = None


@dataclass(frozen=True)
class Gallery:
    """A grid of `images` with a `caption`. Their `source` decides whether they are logged to W&B, under `name`."""

    name: str
    caption: str
    images: Tensor
    source: Literal["private", "recovered", "control"]


@dataclass(frozen=True)
class Scorecard:
    """The evaluation of a run.

    Attributes:
        verdict: The conclusion. None if no attack was run.
        sentence: The summary that explains the verdict.
        metrics: The metrics by name.
        galleries: Image grids for the report.
        arrays: The content of `images.npz`.
        curves: The attack's optimization curves, by name.
        reconstructions: Images to save as PNG files.
        seconds: Durations by stage.
        plots: Plots for the report.
        tables: Tables for the report, also saved as CSV files.
        kept: The content of each of the user's files without the dropped records, by its path within `kept/`.
        scope: What the attack declares that it can exclude.
        specs: The declarations of `metrics`. Those in `Evaluator.metrics` are added automatically.
        model_files: The content of each file of the saved models, by its path within `models/`.
    """

    verdict: Verdict | None
    sentence: str
    metrics: dict[str, Metric] = field(default_factory=dict)
    galleries: list[Gallery] = field(default_factory=list)
    arrays: dict[str, Tensor] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)
    reconstructions: Tensor | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    kept: dict[Path, bytes] = field(default_factory=dict)
    scope: Scope | None = None
    specs: Sequence[MetricSpec] = ()
    model_files: dict[Path, bytes] = field(default_factory=dict)

    def add_metrics(self, metrics: dict[str, Metric], specs: Sequence[MetricSpec]) -> Scorecard:
        """Return a copy with `metrics` and their `specs`, which replace any of the same name."""
        return replace(self, metrics=self.metrics | metrics, specs=(*specs, *self.specs))


type OutputSaver = Callable[[Scorecard], None]


def discard_output(card: Scorecard) -> None:
    """Ignore `card`. This is the `OutputSaver` of a run without an output directory."""
