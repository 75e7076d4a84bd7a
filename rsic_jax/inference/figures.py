"""Figures of a model's attention, its deformable convolutions and its training curves."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from rsic_jax.inference.caption import Caption
from rsic_jax.utils.files import write_atomically
from rsic_jax.utils.outputs import OutputKind

MAX_COLUMN_COUNT = 6
PANEL_SIZE_INCHES = 1.9
# The overlay runs from black, for no attention, to this color, which is visible even on water.
HEATMAP_COLOR, OVERLAY_ALPHA = (255, 200, 40), 0.45


def _is_matplotlib_png(path: Path) -> bool:
    with path.open("rb") as file:
        return b"tEXtSoftware\0Matplotlib" in file.read(256)


# Sufficient because the caller also names these files *.attention.png.
ATTENTION_FIGURE = OutputKind("an attention figure", _is_matplotlib_png)


def write_attention_figure(path: Path, pixels: np.ndarray, caption: Caption) -> None:
    with write_atomically(path) as temporary_path:
        plot_attention(pixels, caption).savefig(temporary_path, format="png")


def plot_attention(pixels: np.ndarray, caption: Caption) -> Figure:
    """Plots the last layer's attention for each word, as in the paper's Figures 3 and 4."""
    assert caption.attention is not None
    overlays = [_overlay_attention(pixels, weights) for weights in caption.attention[-1]]
    panels = [("", pixels), *zip(caption.words, overlays, strict=True)]
    column_count = min(MAX_COLUMN_COUNT, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure_size = PANEL_SIZE_INCHES * column_count, (PANEL_SIZE_INCHES + 0.3) * row_count + 0.4
    figure = Figure(figure_size, layout="constrained")
    figure.suptitle(caption.text, parse_math=False, wrap=True)
    for index, (word, image) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.imshow(image.astype(np.uint8), interpolation="bilinear")
        axes.set_title(word, parse_math=False)
        axes.set_axis_off()
    return figure


def _overlay_attention(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    heatmap = Image.fromarray((weights / weights.max()).astype(np.float32))
    intensity = np.asarray(heatmap.resize(pixels.shape[:2], Image.Resampling.BICUBIC)).clip(0, 1)
    return (1 - OVERLAY_ALPHA) * pixels + OVERLAY_ALPHA * intensity[..., None] * HEATMAP_COLOR


def plot_sampling_points(pixels: np.ndarray, layer_points: list[np.ndarray]) -> Figure:
    """Plots 16 kernels of each deformable convolution, with a line for each tap's offset."""
    figure = Figure((4.5 * len(layer_points), 4.8), layout="constrained")
    for index, points in enumerate(layer_points, 1):
        grid_size = len(points)
        centers = np.unique(np.linspace(0, grid_size, 9)[1::2].astype(int))
        sample_y, sample_x = points[np.ix_(centers, centers)].reshape(-1, 2).T
        grid = np.stack(np.meshgrid(centers, centers, [-1, 0, 1], [-1, 0, 1], indexing="ij"))
        tap_y, tap_x = (grid[:2] + grid[2:]).reshape(2, -1)
        x_limits, y_limits = (-0.5, grid_size - 0.5), (grid_size - 0.5, -0.5)
        axes = figure.add_subplot(1, len(layer_points), index)
        axes.imshow(pixels, extent=(*x_limits, *y_limits), alpha=0.85)
        axes.plot([tap_x, sample_x], [tap_y, sample_y], "w-", linewidth=0.7)
        axes.plot(tap_x, tap_y, "w.", markersize=3)
        axes.plot(sample_x, sample_y, "o", color="#ff3d00", markersize=3.5)
        axes.set(xlim=x_limits, ylim=y_limits, title=f"Deformable convolution {index}")
        axes.set_axis_off()
    return figure


def plot_training_curves(log_records: list[dict[str, Any]]) -> Figure:
    steps = [record for record in log_records if record["kind"] == "train" and record["finite"]]
    epochs = [record for record in log_records if record["kind"] == "validation"]
    curves = {
        "Cross-entropy, all heads": [(r["step"], r["loss"]) for r in steps if "reward" not in r],
        "Self-critical reward": [(r["step"], r["reward"]) for r in steps if "reward" in r],
        "Validation CIDEr-D": [(r["step"], r["CIDEr-D"]) for r in epochs],
        "Validation BLEU-4": [(r["step"], r["BLEU-4"]) for r in epochs],
    }
    curves = {title: points for title, points in curves.items() if points}
    figure = Figure((3.6 * len(curves), 2.8), layout="constrained")
    for index, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), index, title=title, xlabel="step")
        line_style = ".-" if title.startswith("Validation") else "-"
        axes.plot(*np.transpose(points), line_style, linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
