"""FedAvg against pfl-research."""

from collections.abc import Iterator
from itertools import product
from statistics import geometric_mean
from typing import Any

from torch import nn

from bench.federations import build_federation
from bench.peers import install_peer
from bench.runner import Implementation, Measurement, time_in_subprocesses
from bench.table import Row, require_valid

ROUNDS = 12
FIRST_ROUND_TOLERANCE = 5e-3  # of the first round's change; a ReLU flipped by rounding adds about 1e-4
FINAL_TOLERANCE = 0.1
MIN_ACCURACY = 0.75


def compare_on_one_thread(device: str) -> Iterator[Row | str]:
    return _compare_with_pfl(device, 1, {"pfl": {}})


def compare_on_two_cores(device: str) -> Iterator[Row | str]:
    return _compare_with_pfl(device, 2, {"pfl, two threads": {"threads": 2}, "pfl, two processes": {"processes": 2}})


def _compare_with_pfl(device: str, threads: int, variants: dict[str, dict[str, int]]) -> Iterator[Row | str]:
    ratios: dict[str, list[float]] = {name: [] for name in variants}
    for model, clients in product(["mlp", "small_cnn"], ["many", "few"]):
        work = _build_workload(
            [f"experiment=speed_{clients}_clients", f"model={model}", f"fl.rounds={10 * ROUNDS}"], device
        )
        layouts = [False, True] if model == "small_cnn" else [False]
        peers = [
            Implementation("bench.with_pfl", {"variant": name, "channels_last": layout} | settings, install_peer("pfl"))
            for (name, settings), layout in product(variants.items(), layouts)
        ]
        candidate, *others = time_in_subprocesses(
            work, [Implementation("bench.with_fedbench", {"threads": threads}), *peers], ROUNDS
        )
        for name in variants:
            baseline = min((each for each in others if each.settings["variant"] == name), key=lambda each: each.seconds)
            yield (
                row := Row(
                    f"A round, {model}, {clients} clients",
                    name,
                    baseline,
                    candidate,
                    _check_agreement(baseline, candidate),
                )
            )
            ratios[name].append(row.ratio)
    yield from (f"Against {name}: {geometric_mean(each):.2f} times in geometric mean." for name, each in ratios.items())


def _build_workload(overrides: list[str], device: str) -> dict[str, Any]:
    """pfl gets the same weights, data and cohorts, and is spared the centering of the images."""
    federation, _ = build_federation(overrides)
    assert isinstance(federation.model, nn.Sequential)
    normalize, *layers = federation.model
    return {
        "overrides": overrides,
        "device": device,
        "layers": layers,
        "clients": [(normalize(data.images), data.labels) for data in federation.clients],
        "cohorts": [federation.sample_cohort(round) for round in range(1 + ROUNDS)],
        "lr": federation.recipe.lr,
        "batch_size": federation.recipe.batch_size,
    }


def _check_agreement(baseline: Measurement, candidate: Measurement) -> str:
    start, first, last = candidate.outputs["weights"]
    pairs = zip(baseline.outputs["weights"], (first, last), strict=True)
    early, late = (((other - own).norm() / (own - start).norm()).item() for other, own in pairs)
    require_valid(early < FIRST_ROUND_TOLERANCE, f"after one round the weights differ by {early:.0e} of their change")
    require_valid(late < FINAL_TOLERANCE, f"in the end the weights differ by {late:.0e} of their change")
    require_valid((accuracy := candidate.outputs["accuracy"]) > MIN_ACCURACY, f"the accuracy is only {accuracy:.2f}")
    return f"weights {early:.0e}, then {late:.0e}; accuracy {accuracy:.2f}"
