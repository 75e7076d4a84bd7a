"""Detects fill: black or white areas without data that a file does not declare as no-data.

Fill is one exact value over a connected area, and ends abruptly. Dark water and snow vary from
pixel to pixel, and where they are clipped, their surroundings are nearly as dark or as bright.
"""

from collections.abc import Callable

import numpy as np

EXTREME_TOLERANCE = 2  # 8-bit levels; lossy compression shifts black and white by this much
BORDER_WIDTH = 24  # pixels; wider than the 16-pixel JPEG blocks that ring at the edge of fill
MIN_BORDER_CONTRAST = 8  # 8-bit levels
MIN_AREA_FRACTION = 0.01
BLANK_AREA_FRACTION = 0.9  # a constant area this large is fill, whatever borders it


def detect_fill(values: np.ndarray, to_levels: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns a boolean [height, width] mask of the fill in one window.

    A collar that crosses a window covers one of its corners. An area that covers only the center
    may be a saturated roof, so it counts only if it is more than half of the window.

    Args:
        values: Stored pixel values, [height, width, band].
        to_levels: Maps stored values to the 8-bit scale, without clipping.
    """
    height, width, _ = values.shape
    seeds = {(row, column): MIN_AREA_FRACTION for row in (0, -1) for column in (0, -1)}
    seeds.setdefault((height // 2, width // 2), 0.5)
    fill = np.zeros((height, width), bool)
    for seed, min_fraction in seeds.items():
        if fill[seed] or not _is_extreme(values[seed], to_levels):
            continue
        area = _find_constant_area(values, seed)
        if area.mean() > BLANK_AREA_FRACTION or (
            area.mean() > min_fraction and _has_abrupt_border(to_levels(values), area, seed)
        ):
            fill |= area
    return fill


def _is_extreme(pixel: np.ndarray, to_levels: Callable[[np.ndarray], np.ndarray]) -> bool:
    levels = to_levels(pixel)
    is_saturated = levels.max() <= EXTREME_TOLERANCE or levels.min() >= 255 - EXTREME_TOLERANCE
    return is_saturated or not pixel.any()


def _find_constant_area(values: np.ndarray, seed: tuple[int, int]) -> np.ndarray:
    from scipy import ndimage  # slow to import, and most images have no extreme corner

    labels, _ = ndimage.label((values == values[seed]).all(axis=-1))
    return labels == labels[seed]


def _has_abrupt_border(levels: np.ndarray, area: np.ndarray, seed: tuple[int, int]) -> bool:
    from scipy import ndimage

    border = ndimage.maximum_filter(area, 2 * BORDER_WIDTH + 1) & ~area
    contrast = np.abs(levels[border] - levels[seed]).max(axis=-1)
    return bool(np.mean(contrast > MIN_BORDER_CONTRAST) > 0.5)
