"""Validates a VRT file before GDAL opens it: GDAL would fetch its URLs and run its Python code."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

from rsic_jax.utils.errors import UserError

MAX_VRT_BYTES = 64_000_000
METADATA_SUFFIX = ".aux.xml"  # GDAL's metadata sidecar, which is not an image

# Lowercase, since GDAL ignores letter case. It also accepts an attribute in place of an element.
_SOURCE_NAMES = {"sourcefilename", "sourcedataset"}
_REJECTED_NAMES = {  # these run code, or open files in ways that are not validated here
    *("pixelfunctioncode", "pixelfunctionlanguage", "openoptions", "arraysource", "group"),
    *("rpctransformer", "geoloctransformer", "verticalshiftgrids"),
}
_ALLOWED_SUBCLASS = re.compile(r"VRT(Sourced|Derived|Warped|Pansharpened)(RasterBand|Dataset)")
_REMOTE_PATH = re.compile(r"://|(^|[\s=:,\"'])/vsi", re.IGNORECASE)
_LOCAL_PATH = re.compile(r"([A-Za-z]:[\\/])?[^:<]+")  # excludes NETCDF:... and inline XML


def list_vrt_sources(path: Path) -> list[Path]:
    """Returns the files that a VRT references directly.

    Raises:
        UserError: If the VRT is invalid, or references anything but existing local files.
    """
    root = _parse_vrt(path)
    # A license or a CRS may cite a URL, which GDAL does not fetch.
    text_elements = {*root.iter("MDI"), *root.iter("Description"), *root.findall("SRS")}
    sources = []
    for element in root.iter():
        tag = element.tag.rpartition("}")[2].lower()
        attributes = [(name.lower(), value) for name, value in element.items()]
        for name, value in [(tag, element.text or ""), *attributes]:
            if _REMOTE_PATH.search(value) and element not in text_elements:
                raise UserError(
                    f"{path} references {value.strip()[:200]}, which is not a plain local file. "
                    "Download or extract it, and reference the copy."
                )
            if name == "subclass" and not _ALLOWED_SUBCLASS.fullmatch(value):
                raise _make_unsupported_error(path, value)
            if name in _REJECTED_NAMES:
                raise _make_unsupported_error(path, name)
        if any(name in _SOURCE_NAMES for name, _ in attributes):
            raise _make_unsupported_error(path, "an attribute as a source")
        if tag in _SOURCE_NAMES:
            sources.append(_resolve_source_path(path, element.text or "", attributes))
    return sources


def _parse_vrt(path: Path) -> ElementTree.Element:
    if path.stat().st_size > MAX_VRT_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_VRT_BYTES / 1e6:.0f} MB for a VRT.")
    content = path.read_bytes()
    if re.search(rb"<!(?!--)", content):  # Python and GDAL could parse these differently
        raise _make_unsupported_error(path, "a DOCTYPE or CDATA section")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not a valid VRT: {error}. Build it again.") from error
    if root.tag != "VRTDataset":
        raise _make_unsupported_error(path, root.tag)
    return root


def _resolve_source_path(vrt_path: Path, filename: str, attributes: list[tuple[str, str]]) -> Path:
    relative_flags = [value for name, value in attributes if name == "relativetovrt"]
    if not _LOCAL_PATH.fullmatch(filename) or relative_flags not in ([], ["0"], ["1"]):
        raise _make_unsupported_error(vrt_path, f"the source {filename[:200]!r}")
    base_directory = vrt_path.resolve().parent if relative_flags == ["1"] else Path.cwd()
    source_path = base_directory / filename.lstrip()
    if source_path.name.endswith(METADATA_SUFFIX) or not os.path.lexists(source_path):
        raise UserError(f"{vrt_path} needs the image {source_path}, which is missing. Restore it.")
    return source_path


def _make_unsupported_error(path: Path, feature: str) -> UserError:
    return UserError(
        f"{path} uses {feature}, which is not supported in a VRT. "
        "If you trust the file, convert it to a GeoTIFF with gdal_translate."
    )
