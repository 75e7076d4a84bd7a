import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from PIL import Image

from rsic_jax.imagery.gdal_raster import GdalRaster
from rsic_jax.imagery.raster import Window

TIMEOUT_SECONDS = 10


def test_close_waits_for_a_concurrent_read(tmp_path, monkeypatch):
    Image.new("L", (8, 8), 90).save(tmp_path / "a.tif")
    raster = GdalRaster(tmp_path / "a.tif")
    read_bands = raster._read_bands
    read_started, read_allowed = threading.Event(), threading.Event()

    def delay_read(*args):
        read_started.set()
        assert read_allowed.wait(TIMEOUT_SECONDS)
        return read_bands(*args)

    monkeypatch.setattr(raster, "_read_bands", delay_read)
    with ThreadPoolExecutor(2) as pool:
        read_future = pool.submit(raster.read, Window(0, 0, 8, 8), [0])
        assert read_started.wait(TIMEOUT_SECONDS)
        wait([pool.submit(raster.close)], timeout=0.2)
        read_allowed.set()
    np.testing.assert_array_equal(read_future.result()[0], 90)
    assert raster.dataset.closed
