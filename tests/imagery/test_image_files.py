import socket

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.vrt import WarpedVRT

from rsic_jax.data.images import read_image
from rsic_jax.imagery.image_files import list_source_files
from rsic_jax.utils.errors import UserError

GRAY = np.random.default_rng(0).integers(1, 255, (8, 8), np.uint8)


def write_vrt(path, source, band_attributes="", extra_xml=""):
    path.write_text(
        '<VRTDataset rasterXSize="8" rasterYSize="8">'
        f'<VRTRasterBand dataType="Byte" {band_attributes}>{extra_xml}'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


@pytest.fixture
def tile_path(tmp_path):
    Image.fromarray(GRAY).save(tmp_path / "tile.tif")
    return tmp_path / "tile.tif"


@pytest.fixture
def loopback_url(monkeypatch):
    """Yields the URL of a loopback server. Teardown asserts that it received no connection."""
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/tile.tif"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_source_files_include_the_metadata_sidecar(tile_path):
    assert list_source_files(tile_path) == [tile_path]
    sidecar_path = tile_path.with_name("tile.tif.aux.xml")
    sidecar_path.write_text("<PAMDataset/>")
    assert list_source_files(tile_path) == [tile_path, sidecar_path]


def test_nested_local_vrts_are_read(tmp_path, tile_path, loopback_url):
    license_xml = f'<Metadata><MDI key="license">{loopback_url}</MDI></Metadata>'
    inner = write_vrt(tmp_path / "inner.vrt", "tile.tif", extra_xml=license_xml)
    outer = write_vrt(tmp_path / "outer.vrt", "inner.vrt")
    assert list_source_files(outer) == [outer, inner, tile_path]
    np.testing.assert_array_equal(read_image(outer, 8).pixels[..., 0], GRAY)


def test_vrts_written_by_gdal_are_read(tmp_path):
    georeferencing = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 5e6)}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 8, 8, 1, dtype="uint8", **georeferencing
    ) as dataset:
        dataset.write(GRAY, 1)
    with rasterio.open(tmp_path / "a.tif") as dataset, WarpedVRT(dataset) as warped:
        rasterio.shutil.copy(dataset, tmp_path / "plain.vrt", driver="VRT")
        rasterio.shutil.copy(warped, tmp_path / "warped.vrt", driver="VRT")
    for name in "plain.vrt", "warped.vrt":
        np.testing.assert_array_equal(read_image(tmp_path / name, 8).pixels[..., 0], GRAY)


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_direct_and_indirect_remote_sources_are_rejected(tmp_path, tile_path, loopback_url, prefix):
    direct = write_vrt(tmp_path / "a.vrt", prefix + loopback_url)
    misnamed = write_vrt(tmp_path / "b.tif", prefix + loopback_url)
    nested = write_vrt(tmp_path / "c.vrt", "b.tif")
    write_vrt(tmp_path / "tile.tif.msk", prefix + loopback_url)
    for path in direct, misnamed, nested, tile_path:
        with pytest.raises(UserError, match="not a plain local file"):
            read_image(path, 8)


def test_source_with_remote_overviews_is_rejected(tmp_path, tile_path, loopback_url):
    tile_path.with_name("tile.tif.aux.xml").write_text(
        f'<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{loopback_url}</MDI>'
        "</Metadata></PAMDataset>"
    )
    with pytest.raises(UserError, match="overviews"):
        read_image(write_vrt(tmp_path / "a.vrt", "tile.tif"), 8)


def test_source_in_unsupported_format_is_rejected(tmp_path, loopback_url):
    (tmp_path / "service.tif").write_text(
        f"<GDAL_WMS><ServerUrl>{loopback_url}</ServerUrl></GDAL_WMS>"
    )
    with pytest.raises(UserError, match=r"service\.tif is not a PNG"):
        read_image(write_vrt(tmp_path / "a.vrt", "service.tif"), 8)


@pytest.mark.parametrize(
    ("source", "band_attributes", "extra_xml", "message"),
    [
        ("tile.tif", "", "<PixelFunctionCode>pass</PixelFunctionCode>", "not supported"),
        ("tile.tif", 'subClass="VRTRawRasterBand"', "", "not supported"),
        ("tile.tif", "", '<SimpleSource SourceFilename="tile.tif"/>', "not supported"),
        ("GTIFF_DIR:1:tile.tif", "", "", "not supported"),
        ("missing.tif", "", "", r"a\.vrt needs the image .*missing\.tif"),
        ("tile.tif", "", "<", "not a valid VRT"),
        ("a.vrt", "", "", r"a\.vrt is corrupt"),
    ],
)
def test_unsafe_or_invalid_vrt_is_rejected(
    tmp_path, tile_path, source, band_attributes, extra_xml, message
):
    with pytest.raises(UserError, match=message):
        read_image(write_vrt(tmp_path / "a.vrt", source, band_attributes, extra_xml), 8)
