"""The outcome of a run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedbench._internal.provenance import Provenance
from fedbench._internal.wording import abbreviate_list
from fedbench.attacks.threat_model import ThreatModel
from fedbench.evaluation.scorecard import Scorecard
from fedbench.federation.hooks import Guarantee

SKIPPED_FILES_IN_SUMMARY = 3


@dataclass(frozen=True)
class Curve:
    """The `values` of the quantity `name` at `steps` along `axis`."""

    name: str
    axis: str
    steps: list[float]
    values: list[float]


@dataclass(frozen=True)
class Result:
    """The outcome of a run.

    Attributes:
        card: The verdict, summary sentence, metrics and artifacts.
        history: The federation's measurements, one dictionary per round.
        seconds: The duration of each stage.
        credit: The dataset's attribution.
        guarantees: The differential privacy guarantees, by the name of their metric.
        threat_model: What the attack could see and do. None without an attack.
        skipped_files: The reason why each input file was skipped, by path.
        skipped_records: The reason why each record gave no example, by path and record number.
        resolved_settings: The value used for each `auto` setting, by dotted key.
        renamed_outputs: The name used for each output file whose own name was taken.
    """

    card: Scorecard
    history: list[dict[str, float]]
    seconds: dict[str, float]
    credit: str
    guarantees: dict[str, Guarantee] = field(default_factory=dict)
    threat_model: ThreatModel | None = None
    skipped_files: dict[str, str] = field(default_factory=dict)
    resolved_settings: dict[str, str] = field(default_factory=dict)
    renamed_outputs: dict[str, str] = field(default_factory=dict)
    skipped_records: dict[str, Mapping[int, str]] = field(default_factory=dict)

    def add_provenance(self, provenance: Provenance) -> Result:
        """Return a copy with the skipped files and records, which the summary names, and the resolved settings."""
        skipped_files, sentence = dict(sorted(provenance.skipped_files.items())), self.card.sentence
        if skipped_files:
            names = [Path(path).name for path in skipped_files]
            sentence += f" Skipped files: {abbreviate_list(names, SKIPPED_FILES_IN_SUMMARY)}."
        if provenance.skipped_records and not self.card.kept:  # a filter's summary names them itself
            counts = [f"{len(reasons)} in {Path(path).name}" for path, reasons in provenance.skipped_records.items()]
            sentence += f" Skipped records: {abbreviate_list(counts, SKIPPED_FILES_IN_SUMMARY)}."
        return replace(
            self,
            card=replace(self.card, sentence=sentence),
            skipped_files=skipped_files,
            skipped_records=provenance.skipped_records,
            resolved_settings=provenance.resolved_settings,
        )

    def group_skipped_records(self) -> list[dict[str, Any]]:
        """Return the `path`, the `reason` and the numbers of the `records` of each group of skipped records."""
        groups = defaultdict(list)
        for path, reasons in self.skipped_records.items():
            for number, reason in reasons.items():
                groups[path, reason].append(number)
        return [{"path": path, "reason": reason, "records": numbers} for (path, reason), numbers in groups.items()]

    @property
    def curves(self) -> list[Curve]:
        """The federation's curves, then the attack's."""
        curves = []
        for name in sorted({name for point in self.history for name in point} - {"round"}):
            points = [point for point in self.history if name in point]
            rounds, values = [point["round"] for point in points], [point[name] for point in points]
            curves.append(Curve(name.replace("_", " "), "round", rounds, values))
        for name, values in self.card.curves.items():
            if values:
                curves.append(Curve(name, "step", list(range(1, len(values) + 1)), values))
        return curves
