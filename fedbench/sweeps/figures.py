"""The plots and image strips of a sweep's report."""

import zipfile
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from fedbench.evaluation.figures import Plot, Series
from fedbench.sweeps.cells import Cell
from fedbench.sweeps.defense_summary import DefenseSummary, find_pareto_front
from fedbench.sweeps.leakage import get_headline
from fedbench.sweeps.runs import Run, group_by, is_number

MIN_CURVE_POINTS = 3
MAX_SERIES = 10
LOG_AXIS_RATIO = 20  # of the largest value to the smallest, from which an axis is logarithmic
STRIP_IMAGE_COUNT, STRIP_HEIGHT = 8, 64

type Accessor = Callable[[DefenseSummary], float | None]


def plot_trade_offs(summaries: Sequence[DefenseSummary]) -> list[Plot]:
    """Plot the leakage of `summaries` against accuracy and against epsilon, where two or more have a value."""
    plots = [
        _plot_trade_off(summaries, "accuracy", lambda item: item.accuracy.value, lambda item: item.error_rate),
        _plot_trade_off(summaries, "epsilon", lambda item: item.epsilon, lambda item: item.epsilon),
    ]
    return [plot for plot in plots if plot]


def plot_settings(runs: Sequence[Run]) -> list[Plot]:
    """Plot the headline metric of `runs` against each numeric setting that was swept."""
    finished = [run for run in runs if run.status == "ok"]
    keys = sorted({key for run in finished for key in run.settings})
    return [plot for key in keys for plot in _plot_setting(finished, key)]


def build_image_strips(cells: Sequence[Cell]) -> dict[str, dict[str, Image.Image]]:
    """Return the images of `cells` by attack and row label. An attack's rows share a seed, and so their victims."""
    strips = {}
    for attack, group in group_by(cells, lambda cell: cell.attack).items():
        labeled_runs = [(cell.defense, run) for cell in group for run in cell.finished_runs]
        rows: dict[str, Image.Image] = {}
        for defense, run in max(group_by(labeled_runs, lambda pair: pair[1].seed).values(), key=len, default=[]):
            try:
                with np.load(run.directory / "images.npz") as arrays:
                    if not rows and arrays["is_victim"].any():
                        rows["private images"] = _build_strip(arrays["private"][arrays["is_victim"]])
                        rows["control"] = _build_strip(arrays["control"])
                    rows[defense] = _build_strip(arrays["samples"])
            except OSError, ValueError, KeyError, zipfile.BadZipFile:
                continue  # most attacks produce no images, and a copy of the runs may omit them
        if rows:
            strips[attack] = rows
    return strips


def _plot_trade_off(summaries: Sequence[DefenseSummary], axis: str, get_x: Accessor, get_cost: Accessor) -> Plot | None:
    def build_series(label: str, items: Sequence[DefenseSummary], is_line: bool = False) -> Series:
        return Series(label, [get_x(item) or 0 for item in items], [item.leakage.value or 0 for item in items], is_line)

    shown = [item for item in summaries if get_x(item) is not None and item.leakage.value is not None]
    if len(shown) < 2:
        return None
    groups = group_by(shown, lambda item: item.defense if len(shown) <= MAX_SERIES else item.defense.split()[0])
    series = [build_series(label, items) for label, items in groups.items()]
    if front := find_pareto_front(shown, get_cost):
        series.insert(0, build_series("Pareto front", front, is_line=True))
    log_x = axis == "epsilon" and _needs_log_axis([get_x(item) or 0 for item in shown])
    return Plot(f"Leakage against {axis}", axis, "leakage of the worst attack", series, "points", log_x)


def _plot_setting(runs: Sequence[Run], key: str) -> list[Plot]:
    numeric_runs = [run for run in runs if is_number(run.settings.get(key))]
    groups = group_by(numeric_runs, lambda run: (run.get_scenario_label(key), get_headline(run.outcome)))
    return [
        Plot(scenario, key, name, series[:MAX_SERIES], log_x=_needs_log_axis([run.settings[key] for run in group]))
        for (scenario, name), group in groups.items()
        if name and (series := _build_curves(group, key, name))
    ]


def _build_curves(runs: Sequence[Run], key: str, metric_name: str) -> list[Series]:
    curves, has_several_attacks = [], len({run.get_attack_label(key) for run in runs}) > 1
    groups = group_by(runs, lambda run: (run.get_attack_label(key), run.get_defense_label(key)))
    for (attack, defense), group in groups.items():
        cells = {x: Cell(attack, defense, seeds) for x, seeds in group_by(group, lambda run: run.settings[key]).items()}
        points = {x: y for x in sorted(cells) if (y := cells[x].get_metric(metric_name).value) is not None}
        if len(points) >= MIN_CURVE_POINTS:
            label = f"{attack}, {defense}" if has_several_attacks else defense
            curves.append(Series(label, list(points), list(points.values())))
    return curves


def _needs_log_axis(values: Sequence[float]) -> bool:
    return 0 < LOG_AXIS_RATIO * min(values) <= max(values)


def _build_strip(images: np.ndarray) -> Image.Image:
    tiles = (images[:STRIP_IMAGE_COUNT].clip(0, 1) * 255).round().astype("uint8")
    pixels = np.concatenate(list(tiles.transpose(0, 2, 3, 1)), axis=1)
    strip = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    strip.thumbnail((STRIP_IMAGE_COUNT * STRIP_HEIGHT, STRIP_HEIGHT))
    return strip
