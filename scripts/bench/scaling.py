"""How time and memory grow with ten times the work. Each size runs once, in a process of its own."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from markdown_table import format_markdown_table

from bench.federations import build_federation
from bench.protocol import iter_repetitions, load_workload, save_outputs
from bench.runner import Implementation, time_in_subprocesses
from fedbench.config import build_experiment, compose
from fedbench.experiment import run_experiment
from fedbench.federation.rounds import Federation
from fedbench.tasks.instruction_tuning import Questions

Work = Callable[[], object]
SAMPLES_PER_CLIENT = 10


def _prepare_training(device: str, *overrides: str, clients: int = 1000, cohort: int = 100, rounds: int = 20) -> Work:
    """Clients hold views of the same few digits, so that the memory is all beyond their data."""
    base, _ = build_federation(
        ["attack=none", "dataset=mnist_5k_iid", "model=mlp", "fl.batch_size=5", *overrides], device
    )
    pool = base.clients[0].join(base.clients)
    client_data = [
        pool[start : start + SAMPLES_PER_CLIENT]
        for start in torch.randint(len(pool) - SAMPLES_PER_CLIENT, [clients]).tolist()
    ]
    sizes = {"clients": clients, "clients_per_round": cohort, "rounds": rounds, "eval_every": None}
    scenario = replace(base.scenario, clients=client_data, recipe=base.recipe.model_copy(update=sizes))
    return lambda: Federation(scenario, base.fabric).train()


def _prepare_filtering(device: str, defense: str, rows: int) -> Work:
    """One client of distinct made-up rows, on the tiny language model."""
    federation, _ = build_federation(["experiment=smoke_badnets", "fl.rounds=0", f"defense={defense}"], device)
    few = [row for data in federation.clients for row in data]
    many = (replace(few[number % len(few)], context=f"Card {number}.") for number in range(rows))
    federation.train()  # on the few rows, so that no size pays for compiling UMAP
    federation.set_client_data([Questions(tuple(many))])
    return federation.train


def _prepare_audit(device: str, speakers: int) -> Work:
    overrides = ["experiment=smoke_speaker_audit", f"dataset.speakers={speakers}", "fl.rounds=5"]
    return partial(
        run_experiment, build_experiment(compose([*overrides, f"hardware.device={device.replace('cuda', 'gpu')}"]))
    )


CASES: dict[str, tuple[int, Callable[[str, int], Work]]] = {
    "Clients, 100 a round": (10_000, lambda device, size: _prepare_training(device, clients=size)),
    "Rounds": (20, lambda device, size: _prepare_training(device, rounds=size)),
    "Cohort, under `clip`": (
        100,
        lambda device, size: _prepare_training(device, "defense=clip", cohort=size, rounds=3),
    ),
    "Rows, `poison_filter`": (5000, lambda device, size: _prepare_filtering(device, "poison_filter", size)),
    "Rows, `protegofed`": (5000, lambda device, size: _prepare_filtering(device, "protegofed", size)),
    "Rows, `graceful`": (5000, lambda device, size: _prepare_filtering(device, "graceful", size)),
    "Speakers, `speaker_audit`": (40, _prepare_audit),
}


def measure_scaling(device: str) -> Iterator[str]:
    lines = []
    for name, (size, _) in CASES.items():
        implementations = [Implementation("bench.scaling", {"size": size * times}) for times in (1, 10)]
        small, large = time_in_subprocesses(
            {"case": name, "device": device}, implementations, repetitions=1, warm_ups=0
        )
        times = [f"{small.seconds:.1f}", f"{large.seconds:.1f}", f"{large.seconds / small.seconds:.1f}"]
        lines.append([name, f"{size:,} to {10 * size:,}", *times, f"{small.peak >> 20} to {large.peak >> 20}"])
    yield format_markdown_table(["Growing", "Size", "Before, s", "After, s", "Ratio", "Peak MiB"], lines)


def main() -> None:
    settings = load_workload()
    os.environ["FEDBENCH_CACHE"] = str(Path(settings["scratch"], "cache", str(settings["size"])))  # an empty one
    work = CASES[settings["case"]][1](settings["device"], settings["size"])
    for _ in iter_repetitions():
        work()
    save_outputs()


if __name__ == "__main__":
    main()
