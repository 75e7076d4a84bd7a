"""Selects the red, green and blue bands of a raster from its band names and color tags."""

import re
from collections.abc import Sequence

from rsic_jax.utils.errors import UserError

RGB = ("red", "green", "blue")
RGBA = (*RGB, "alpha")
OTHER_BAND = "other"  # a spectral band that is known not to be red, green or blue

_OTHER_NAME = re.compile(r"\b(nir|swir|infra\w*|edge|rededge|coastal|yellow|thermal|[hv][hv])\b")
_SENSOR_BAND_NAME = re.compile(r"(?:^|[^a-z])b0?(\d+a?)$")  # B2, B02, B8A, SR_B2


def interpret_bands(names: Sequence[str], tags: Sequence[str]) -> tuple[str, ...]:
    """Returns each band's color: one of `RGBA`, another label, or "" if it is unknown.

    Names take precedence over tags, because GDAL tags any 8-bit file as RGB or RGBA by default.
    """
    colors = [_parse_color_name(name) for name in names]
    if not set(colors) & set(RGB):
        colors = _parse_sensor_band_names(names) or colors
    return tuple(color or tag for color, tag in zip(colors, tags, strict=True))


def _parse_color_name(name: str) -> str:
    words = re.findall("[a-z]+[0-9]*", name.lower())
    if _OTHER_NAME.search(" ".join(words)):
        return OTHER_BAND
    return next((color for color in RGBA if color in words or words == [color[0]]), "")


def _parse_sensor_band_names(names: Sequence[str]) -> list[str] | None:
    """Interprets names such as B2, whose numbers increase with wavelength on optical satellites."""
    matches = [_SENSOR_BAND_NAME.search(name.strip().lower()) for name in names]
    numbers = [match[1] if match else "" for match in matches]
    present = set(filter(None, numbers))
    if all(number in ("", str(index)) for index, number in enumerate(numbers, 1)):
        return None  # the names only count the bands, and say nothing about the sensor
    if present == {"1", "2", "3"}:  # Landsat 4 to 7
        colors = {"3": "red", "2": "green", "1": "blue"}
    elif "1" not in present or "8a" in present:  # Sentinel-2, and Landsat 8 and 9
        colors = {"4": "red", "3": "green", "2": "blue"}
    else:
        colors = {}
    return [colors.get(number, OTHER_BAND) if number else "" for number in numbers]


def select_bands(name: str, colors: Sequence[str], bands: Sequence[int] | None) -> list[int]:
    """Returns the zero-based indices of the red, green and blue bands, or of one gray band.

    Args:
        name: The raster's name, for error messages.
        colors: Each band's color, as `interpret_bands` returns them.
        bands: One-based indices from the user, which override `colors`.

    Raises:
        UserError: If `bands` is out of range, or is None and `colors` is ambiguous.
    """
    if bands is not None:
        if max(bands) > len(colors):
            raise UserError(f"{name} has no band {max(bands)}, only {len(colors)}. Change `bands`.")
        return [band - 1 for band in bands]
    if all(colors.count(color) == 1 for color in RGB):
        return [colors.index(color) for color in RGB]
    if tuple(colors[1:]) in ((), ("alpha",)):
        return [0]
    if len(colors) == 3 and all(color in ("", RGB[index]) for index, color in enumerate(colors)):
        return [0, 1, 2]
    raise UserError(
        f"{name} has {len(colors)} bands and does not say which are red, green and blue. "
        "Select them as in `bands=3,2,1`."
    )
