"""Reads PIL images and plain 8-bit files.

Pillow is faster than GDAL on small files, and decodes JPEG exactly as for a user's own PIL image.
"""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from rsic_jax.imagery.bands import RGBA
from rsic_jax.imagery.image_files import detect_driver, has_gdal_sidecars
from rsic_jax.imagery.raster import Raster, Window, make_decode_error, suppress_warnings, take_bands

MAX_PILLOW_PIXELS = 50_000_000  # Pillow decodes the entire file; GDAL reads larger ones in strips

_IMAGE_CLASS_BY_DRIVER: dict[str, Callable[[BinaryIO], Image.Image]] = {
    "GTiff": TiffImageFile,
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,
    "WEBP": WebPImageFile,
}
DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError)
# Georeferencing, band metadata and no-data, which Pillow ignores.
GDAL_TIFF_TAGS = (33550, 34264, 42112, 42113)
_SUPPORTED_TIFF_COMPRESSIONS = (1, 5, 7, 8)  # none, LZW, JPEG and Deflate


class PillowRaster(Raster):
    def __init__(self, image: Image.Image, name: str) -> None:
        self.name = name
        try:
            image.load()
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                image = ImageOps.exif_transpose(image)
        except DECODE_ERRORS as error:
            raise make_decode_error(name, error) from error
        self.is_8_bit = not image.mode.startswith(("I", "F"))
        has_direct_bands = image.mode in ("L", "RGB", "RGBA") and "transparency" not in image.info
        if self.is_8_bit and not has_direct_bands:
            image = image.convert("RGBA")
        self._image = image
        self.width, self.height = image.size
        self.color_interpretation = RGBA[: len(image.mode)] if "RGB" in image.mode else ("",)

    def read(self, window: Window, bands: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
        column, row, width, height = window
        crop = self._image.crop((column, row, column + width, row + height))
        return take_bands(np.atleast_3d(np.asarray(crop)), bands), None


def read_with_pillow(path: Path) -> PillowRaster | None:
    """Decodes a plain 8-bit file. Returns None for a file that needs GDAL."""
    image_class = _IMAGE_CLASS_BY_DRIVER.get(detect_driver(path))
    if image_class is None or has_gdal_sidecars(path):
        return None
    with path.open("rb") as file:
        try:
            with suppress_warnings():
                image = image_class(file)
        except (*DECODE_ERRORS, Image.DecompressionBombError):  # the last only means "large"
            return None
        if image.width * image.height > MAX_PILLOW_PIXELS or not is_supported_by_pillow(image):
            return None
        return PillowRaster(image, str(path))


def is_supported_by_pillow(image: Image.Image) -> bool:
    """False if loading the opened file would silently discard bits, bands or metadata."""
    if isinstance(image, PngImageFile):
        return not any(";16" in str(raw_mode) for *_, raw_mode in image.tile)
    if isinstance(image, TiffImageFile):
        tags = image.tag_v2
        return (
            image.mode == "RGB"
            and tags.get(ExifTags.Base.BitsPerSample) == (8, 8, 8)
            and tags.get(ExifTags.Base.PlanarConfiguration, 1) == 1
            and tags.get(ExifTags.Base.Compression, 1) in _SUPPORTED_TIFF_COMPRESSIONS
            and not any(tag in tags for tag in GDAL_TIFF_TAGS)
        )
    return image.format != "JPEG2000"


def check_jpeg_is_complete(path: Path) -> None:
    """Decodes a JPEG file at an eighth of its size, and raises `UserError` if it is truncated."""
    try:
        with JpegImageFile(path) as image:
            image.draft(None, (1, 1))
            image.load()
    except DECODE_ERRORS as error:
        raise make_decode_error(path, error) from error
