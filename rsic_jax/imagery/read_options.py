"""User settings for reading images. Free of heavy imports, because the command line uses it."""

import math
from dataclasses import dataclass

from rsic_jax.utils.errors import UserError

BANDS_HINT = "Give red, green and blue, one-based, as in 3,2,1; or one band for gray."
RANGE_HINT = "Give the value for black, then a larger one for white, as in 0,2047."
NO_NODATA = "none"


@dataclass(frozen=True)
class ReadOptions:
    """Overrides for what the reader otherwise infers from an image.

    Attributes:
        bands: One-based indices of the red, green and blue bands, or of one gray band.
        value_range: Values mapped to black and to white.
        nodata: Stored value of pixels without data, in place of the file's declared value and of
            fill detection. NaN equals no pixel, so it only disables those two.
    """

    bands: tuple[int, ...] | None = None
    value_range: tuple[float, float] | None = None
    nodata: float | None = None

    def __post_init__(self) -> None:
        if self.bands is not None and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            raise UserError(f"`bands={_format_numbers(self.bands)}` is invalid. {BANDS_HINT}")
        limits = self.value_range
        if limits is not None and not (
            len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf
        ):
            raise UserError(f"`value_range={_format_numbers(limits)}` is invalid. {RANGE_HINT}")

    @classmethod
    def parse(cls, bands: str = "", value_range: str = "", nodata: str = "") -> "ReadOptions":
        """Parses text such as "3,2,1", "0,2047" and "-9999". Empty text leaves an option unset."""
        return cls(_parse_bands(bands), _parse_range(value_range), _parse_nodata(nodata))


DEFAULT_READ_OPTIONS = ReadOptions()


def _parse_bands(text: str) -> tuple[int, ...] | None:
    try:
        return tuple(map(int, text.split(","))) if text.strip() else None
    except ValueError:
        raise UserError(f"`bands={text}` is invalid. {BANDS_HINT}") from None


def _parse_range(text: str) -> tuple[float, float] | None:
    if not text.strip():
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise UserError(f"`value_range={text}` is invalid. {RANGE_HINT}") from None
    return low, high


def _parse_nodata(text: str) -> float | None:
    if not text.strip():
        return None
    try:
        return math.nan if text.strip().lower() == NO_NODATA else float(text)
    except ValueError:
        raise UserError(
            f"`nodata={text}` is invalid. Give a number, as in -9999, or {NO_NODATA}."
        ) from None


def _format_numbers(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
