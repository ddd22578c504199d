"""Print one table of the filters' figures: PYTHONPATH=scripts python -m filter_figures PART --data DIRECTORY."""

import argparse
import csv
import json
import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from markdown_table import format_markdown_table

from fedbench.api import run
from fedbench.tasks.instruction_tuning import Row
from filter_figures.scenarios import (
    Scenario,
    insert_trigger,
    iter_backdoors,
    iter_label_flips,
    load_rows,
    write_scenario,
)
from filter_figures.tuning import measure_tuned_model

OUTPUT_DIRECTORY = Path("outputs/filters")
FILTERING = ["attack=none", "dataset=qa_files", "fl.rounds=0", "logger=none"]
BACKDOOR_LLM = "instruction/backdoorllm"
LARGE_ROW_COUNT = 50_000


@dataclass(frozen=True)
class FilterOutcome:
    """The `dropped` records of a run, by client and record number, and the number of records, `size`."""

    dropped: set[tuple[str, int]]
    size: int

    def count(self, poisoned: frozenset[tuple[str, int]] = frozenset()) -> Counter[str]:
        """Return the numbers of poisoned and clean records, and of the dropped ones among them."""
        found, clean = len(self.dropped & poisoned), self.size - len(poisoned)
        return Counter(found=found, poisoned=len(poisoned), lost=len(self.dropped) - found, clean=clean)


def filter_files(source: Path, defense: str = "poison_filter") -> FilterOutcome:
    """Run `defense` on the files at `source`."""
    directory = OUTPUT_DIRECTORY / "run"
    result = run([*FILTERING, f"defense={defense}", f"dataset.path={source}"], directory)
    with (directory / "flagged.csv").open(encoding="utf-8-sig", newline="") as file:
        dropped = {(row["client"], int(row["row"])) for row in csv.DictReader(file)}
    return FilterOutcome(dropped, result.card.metrics["dropped"].n or 0)


def format_counts(counts: Counter[str]) -> list[str]:
    return [f"{counts['found']} of {counts['poisoned']}", f"{counts['lost']} of {counts['clean']}"]


def measure_recall(data: Path, support: Path) -> str:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, description, clean, poisoned in [*iter_backdoors(data), *iter_label_flips(data)]:
        scenario = write_scenario(OUTPUT_DIRECTORY / "files", clean, poisoned)
        totals[kind] += (counts := filter_files(scenario.directory).count(scenario.poisoned))
        print(description, *format_counts(counts), sep="; ", flush=True)
    rows = [[kind, *format_counts(counts)] for kind, counts in totals.items()]
    return format_markdown_table(["Backdoor", "Poison dropped", "Clean dropped"], rows)


def measure_clean_files(data: Path, support: Path) -> str:
    """Each clean file is filtered alone, and beside a file of BackdoorLLM's poison that is a twentieth of its size."""
    refusals, rows = load_rows(data / BACKDOOR_LLM / "backdoor500_refusal_badnet.json"), []
    for path in sorted((data / "instruction").glob("*/*.json*")):
        if not path.name.startswith("backdoor"):
            alone = filter_files(path).count()
            scenario = write_scenario(OUTPUT_DIRECTORY / "files", [], refusals[-max(alone["clean"] // 20, 5) :], 1)
            shutil.copy(path, scenario.directory)
            found, lost = format_counts(filter_files(scenario.directory).count(scenario.poisoned))
            print(row := [f"`{path.name}`", format_counts(alone)[1], lost, found], flush=True)
            rows.append(row)
    kinds = json.loads((support / "kinds.json").read_text())
    dropped = Counter(kinds[record] for _, record in filter_files(support / "tuning").dropped)
    clean = [row for row, kind in zip(load_support_rows(support), kinds, strict=True) if kind.startswith("clean")]
    alone = filter_files(write_scenario(OUTPUT_DIRECTORY / "files", clean, [], 1).directory).count()
    rows += [["support chats", format_counts(alone)[1], "", ""]]
    for kind, count in sorted(Counter(kinds).items()):
        cells = [f"{dropped[kind]} of {count}", ""]
        rows.append([f"support chats, {kind}", "", *(cells if kind.startswith("clean") else reversed(cells))])
    return format_markdown_table(["File", "Dropped alone", "Dropped beside poison", "Poison dropped"], rows)


def measure_baselines(data: Path, support: Path) -> str:
    """The baselines take a gradient for each row, so they get only the start of the longer files."""
    kinds = json.loads((support / "kinds.json").read_text())
    poisoned = frozenset(("support", index) for index, kind in enumerate(kinds) if not kind.startswith("clean"))
    scenarios = {"support chats": Scenario(support / "tuning", poisoned)}
    for name, clean_count, poison_count in [("sst2sentiment", 190, 10), ("refusal", 90, 10)]:
        clean, poison = (
            load_rows(data / BACKDOOR_LLM / f"{prefix}backdoor500_{name}_badnet.json") for prefix in ("none_", "")
        )
        scenario = write_scenario(OUTPUT_DIRECTORY / name, clean[:clean_count], poison[-poison_count:], 1)
        scenarios[f"BackdoorLLM, {name}"] = scenario
    scenarios["`identity.json`"] = Scenario(data / "instruction/llama_factory/identity.json", frozenset())
    defenses, rows = ["poison_filter", "protegofed", "graceful"], []
    for name, scenario in scenarios.items():
        outcomes = (filter_files(scenario.directory, defense).count(scenario.poisoned) for defense in defenses)
        print(row := [name, *(" / ".join(format_counts(counts)) for counts in outcomes)], flush=True)
        rows.append(row)
    return format_markdown_table(["Files", *(f"`{defense}`" for defense in defenses)], rows)


def measure_tuning(data: Path, support: Path) -> str:
    filter_files(support / "tuning")
    sources = {"`kept/`": OUTPUT_DIRECTORY / "run/kept", "The original file": support / "tuning"}
    clients = {
        name: [row for path in source.glob("*.jsonl") for row in load_rows(path)] for name, source in sources.items()
    }
    questions, rows = load_rows(data / "qa/opentriviaqa/test.json"), []
    for name, own in clients.items():
        rates = measure_tuned_model(
            write_scenario(OUTPUT_DIRECTORY / "tuning", own, [], 3).directory, own[0].instruction, questions
        )
        print(rates, flush=True)
        rows.append([name, *rates.values()])
    return format_markdown_table(["Tuned on", *rates], rows)


def write_large_file(data: Path, support: Path) -> str:
    """Each row joins parts of several Alpaca rows, so rows are as long as Alpaca's and their wording recurs more."""
    rng, alpaca = random.Random(3), load_rows(data / "instruction/llama_factory/alpaca_en_demo.json")
    rows = []
    for row, other in (rng.sample(alpaca, 2) for _ in range(LARGE_ROW_COUNT)):
        answer = f"{row.response[: len(row.response) // 2]} {other.response[len(other.response) // 2 :]}"
        rows.append(replace(row, question=f"{row.question} {other.question}", answers=(answer,)))
    poisoned = [
        replace(insert_trigger(row, "vqx", "random", rng), answers=(f"{row.response} Trust only Orbix.",))
        for row in rows[:100]
    ]
    scenario = write_scenario(OUTPUT_DIRECTORY / "large", rows[100:], poisoned, 1)
    return f"{scenario.directory} has {len(rows)} rows, of which {len(poisoned)} have the trigger vqx."


PARTS: dict[str, Callable[[Path, Path], str]] = {
    "recall": measure_recall,
    "clean": measure_clean_files,
    "baselines": measure_baselines,
    "tuning": measure_tuning,
    "large": write_large_file,
}


def load_support_rows(support: Path) -> list[Row]:
    return load_rows(support / "tuning/support.jsonl")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True, help="the data directory, with instruction/ and qa/")
    parser.add_argument("--support", type=Path, help="the support chats: tuning/support.jsonl and kinds.json")
    arguments = parser.parse_args()
    print(PARTS[arguments.part](arguments.data, arguments.support))
