"""Loads one image of a data set, with the reader that captioning and maps also use."""

from rsic_jax.imagery.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from rsic_jax.imagery.reader import ResizedImage, read_full_raster
from rsic_jax.imagery.sources import ImageSource, open_raster


def read_image(
    source: ImageSource, size: int, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> ResizedImage:
    """Reads an entire image as 8-bit RGB, resized to `size` by `size`. It is thread-safe.

    Raises:
        UserError: If the image is unreadable or too large, or its bands are ambiguous.
    """
    with open_raster(source, options) as raster:
        return read_full_raster(raster, size, options)
