"""A run's `report.html`, and its tensors as images and as `images.npz`."""

import io
import math
from typing import Any

import numpy as np
from omegaconf import OmegaConf
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from fedbench.evaluation.figures import Plot, Series
from fedbench.evaluation.metric_specs import select_specs
from fedbench.reporting.pages import render_page
from fedbench.reporting.result import Result
from fedbench.reporting.table_formats import METRIC_HEADINGS, format_metric_row

MAX_TABLE_ROWS = 500  # in the report; the CSV file has them all


def render_report(result: Result, config: dict[str, Any]) -> str:
    """Return the HTML report of `result`, which `config` produced."""
    card = result.card
    return render_page(
        "run.html.jinja",
        result=result,
        card=card,
        build_image_grid=build_image_grid,
        headings=METRIC_HEADINGS,
        rows=[format_metric_row(name, metric) for name, metric in card.metrics.items()],
        specs=select_specs(card.metrics, card.specs),
        curves=[Plot(curve.name, curve.axis, "", [Series("", curve.steps, curve.values)]) for curve in result.curves],
        max_rows=MAX_TABLE_ROWS,
        config=OmegaConf.to_yaml(config),
    )


def build_image_grid(images: Tensor, column_count: int | None = None) -> Image.Image:
    """Return `images` in a grid, which is square unless `column_count` is given."""
    return to_pil_image(make_grid(images, column_count or math.ceil(len(images) ** 0.5), padding=1, pad_value=1))


def encode_images(images: Tensor | None) -> dict[str, bytes]:
    """Return a PNG file for each of `images`, named 000.png and so on."""
    files = {}
    for index, image in enumerate([] if images is None else (images * 255).round().byte()):
        to_pil_image(image).save(content := io.BytesIO(), "png")
        files[f"{index:03}.png"] = content.getvalue()
    return files


def encode_arrays(arrays: dict[str, Tensor]) -> bytes:
    """Return the content of an `.npz` file that holds `arrays`."""
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **{name: value.numpy(force=True) for name, value in arrays.items()})
    return content.getvalue()
