"""Rendering an HTML page and its plots. A page is one file, with no scripts and no external resources."""

import base64
import io
import math
from functools import cache
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from fedbench.evaluation.figures import Plot
from fedbench.reporting.table_formats import format_number

BIN_COUNT = 20
MAX_MARKED_POINTS = 19  # a line through more points than this has no markers
MARKERS = ".sx+^D"  # so that lines which coincide can be distinguished
MAX_INSET_LEGEND_ENTRIES = 4  # a longer legend goes below the axes
LEGEND_ROW_INCHES = 0.17


def render_page(template: str, **values: Any) -> str:
    """Return the HTML of the `template` file, filled with `values`."""
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    loader = PackageLoader(__package__, "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters.update(image_url=_encode_image, plot_url=_encode_plot, number=format_number)
    return environment


def _encode_image(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _encode_plot(plot: Plot) -> str:
    _draw_plot(plot).savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"


def _draw_plot(plot: Plot) -> Figure:
    labels = [_escape_math(series.label) for series in plot.series]
    legend_height = LEGEND_ROW_INCHES * math.ceil(len(labels) / 2) if len(labels) > MAX_INSET_LEGEND_ENTRIES else 0
    figure = Figure(figsize=(3.6, height := 2.8 + legend_height))
    figure.subplots_adjust(left=0.21, bottom=(0.48 + legend_height) / height, right=0.96, top=1 - 0.28 / height)
    axes = figure.add_subplot()
    if plot.kind == "histogram":
        axes.hist([series.x for series in plot.series], BIN_COUNT, histtype="stepfilled", alpha=0.6, label=labels)
    for series, label, marker in zip(plot.series, labels, cycle(MARKERS), strict=False):
        is_sparse = len(series.x) <= MAX_MARKED_POINTS
        if series.is_line:
            axes.plot(series.x, series.y, color="gray", linewidth=1, zorder=0, label=label)
        elif plot.kind == "points":
            axes.scatter(series.x, series.y, s=24 if is_sparse else 6, label=label)
        elif plot.kind == "lines":
            axes.plot(series.x, series.y, linewidth=1, marker=marker * is_sparse, fillstyle="none", label=label)
    axes.set_title(_escape_math(plot.title), fontsize="medium")
    axes.set(xlabel=_escape_math(plot.x_label), ylabel=_escape_math(plot.y_label))
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    if legend_height:
        figure.legend(fontsize="x-small", frameon=False, loc="lower center", ncols=2)
    elif len(labels) > 1:
        axes.legend(fontsize="x-small", frameon=False)
    return figure


def _escape_math(text: str) -> str:
    """Matplotlib would read dollar signs in a user's names as mathematics."""
    return text.replace("$", r"\$")
