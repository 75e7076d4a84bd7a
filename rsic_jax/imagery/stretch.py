"""Maps data deeper than 8 bits to the range of 0 to 255 that the model was trained on."""

import numpy as np

# Float, 8-, 10-, 11- and 12-bit, reflectance times 10,000, then 14- and 16-bit data.
FULL_SCALES = (1, 255, 1023, 2047, 4095, 10_000, 16_383, 65_535)
OUTLIER_PERCENT = 0.1
MARGIN = 0.1

NEIGHBOR_COUNT = 8  # distinct values that a possible fill value is compared with
MIN_SPIKE_RATIO = 10
MIN_GAP_FRACTION = 0.2  # of the range of the other values
MIN_FILL_DISTANCE = 3  # in units of the span between the 5th and 95th percentiles


def choose_range(sample: np.ndarray) -> tuple[float, float]:
    """Returns the values to map to black and white, given a sample of valid pixels [pixel, band].

    All bands share one range, which keeps their color balance.
    """
    if sample.size == 0:
        return 0, 1
    values = _remove_fill(sample.astype(np.float64).ravel())
    if sample.dtype.kind in "iu" and values.min() >= 0 and 1 < values.max() <= 255:
        return 0, 255  # 8-bit data in a wider type

    dark, bright = map(float, np.percentile(values, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]))
    if dark == bright:  # a constant image is black, white or mid-gray
        return (0, 1) if bright <= 0 else (0, bright if bright in FULL_SCALES else 2 * bright)

    # Data that fills its scale is already exposed for viewing; more contrast would distort it.
    scale = next((scale for scale in FULL_SCALES if bright <= scale), None)
    if scale and dark >= 0 and bright >= scale / 2 and bright - dark >= scale / 4:
        return 0, scale

    margin = MARGIN * (bright - dark)
    return (max(0, dark - margin) if dark >= 0 else dark - margin), bright + margin


def _remove_fill(values: np.ndarray) -> np.ndarray:
    """Removes undeclared no-data: frequent values at an end of the histogram that do not fit it."""
    distinct, counts = np.unique(values, return_counts=True)
    min_count = OUTLIER_PERCENT / 100 * len(values) / 2
    start, stop = 0, len(distinct)
    while stop - start > NEIGHBOR_COUNT:
        if _starts_with_fill(distinct[start:stop], counts[start:stop], min_count):
            start += 1
        elif _starts_with_fill(distinct[start:stop][::-1], counts[start:stop][::-1], min_count):
            stop -= 1
        else:
            break
    values = values[(values >= distinct[start]) & (values <= distinct[stop - 1])]

    # Resampling blends fill with data along its edge, which leaves values between the two.
    dark, bright = np.percentile(values, [5, 95])
    distance = MIN_FILL_DISTANCE * (bright - dark)
    if distinct[0] < min(distinct[start], dark - distance):
        values = values[values >= dark - distance]
    if distinct[-1] > max(distinct[stop - 1], bright + distance):
        values = values[values <= bright + distance]
    return values


def _starts_with_fill(distinct: np.ndarray, counts: np.ndarray, min_count: float) -> bool:
    """Whether the histogram's first value is a spike, or is separated from the rest by a gap."""
    is_spike = counts[0] > MIN_SPIKE_RATIO * np.median(counts[1 : 1 + NEIGHBOR_COUNT])
    gap, remaining_range = abs(distinct[1] - distinct[0]), abs(distinct[-1] - distinct[1])
    is_isolated = gap > MIN_GAP_FRACTION * remaining_range
    return counts[0] > min_count and (is_spike or is_isolated)


def scale_to_levels(values: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Maps `value_range` linearly to 0 to 255, in float64 and without clipping."""
    low, high = value_range
    levels = values.astype(np.float64, order="C")
    with np.errstate(over="ignore"):  # fill may be the most negative float64
        levels -= low
        levels *= 255 / (high - low)
    return levels


def quantize_levels(levels: np.ndarray) -> np.ndarray:
    """Clips and rounds to uint8, overwriting `levels`. NaN becomes 0."""
    levels.clip(0, 255, out=levels)
    return np.nan_to_num(levels, copy=False).round(out=levels).astype(np.uint8)
