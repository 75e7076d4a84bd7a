import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from rsic_jax.data.images import read_image
from rsic_jax.imagery.read_options import ReadOptions

SIZE = 256
RNG = np.random.default_rng(0)
TEXTURE = ndimage.gaussian_filter(RNG.standard_normal((SIZE, SIZE, 3)), (3, 3, 0))
TEXTURE /= TEXTURE.std()
LAND = (120 + 30 * TEXTURE).clip(1, 254)
COLLAR = np.add.outer(np.arange(SIZE), np.arange(SIZE))[..., None] < 300  # 66% of the image


def get_valid_fraction(values, **options):
    return read_image(values, 32, ReadOptions(**options)).valid_fraction


@pytest.mark.parametrize(
    ("dtype", "gain", "fill"),
    [
        *[("uint8", 1, fill) for fill in (0, 1, 254, 255)],
        *[("uint16", 8, fill) for fill in (0, 65_535)],
        *[("int16", 8, fill) for fill in (-10_000, -32_767, -1, 32_767)],
        *[("float32", 1e-3, fill) for fill in (0, -1, -10_000, 1e20)],
        ("float64", 1e-3, np.finfo(float).min),
    ],
)
def test_undeclared_collar_is_detected(dtype, gain, fill):
    values = np.where(COLLAR, fill, LAND * gain).astype(dtype)
    assert get_valid_fraction(values) == pytest.approx(1 - COLLAR.mean())
    assert get_valid_fraction(np.full((8, 8, 3), fill, dtype), value_range=(0, 255 * gain)) == 0


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize("fill", [0, 255])
def test_collar_is_detected_after_jpeg_compression(fill, quality):
    image = Image.fromarray(np.where(COLLAR, fill, LAND).astype(np.uint8))
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    assert get_valid_fraction(Image.open(buffer)) == pytest.approx(1 - COLLAR.mean(), abs=0.07)


def test_fill_is_detected_in_a_large_window():
    values = np.zeros((3000, 2000, 3), np.uint8)
    values[0, 0] = 3
    assert get_valid_fraction(values) < 0.001
    values[:600] = 90
    assert get_valid_fraction(values) == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    "values",
    [
        RNG.integers(0, 3, LAND.shape),
        np.where(COLLAR, RNG.integers(0, 3, LAND.shape), LAND),
        np.where(COLLAR, (4, 9, 14), LAND),
        -2 + 3 * TEXTURE[..., :1].repeat(3, axis=-1),
        258 + 5 * TEXTURE[..., :1].repeat(3, axis=-1),
        np.where(COLLAR, 252 + 3 * RNG.standard_normal(LAND.shape), LAND),
        np.pad(np.full((100, 100, 3), 255), [(78, 78), (78, 78), (0, 0)], constant_values=90),
    ],
    ids=["water", "coast", "flat water", "clipped water", "clipped snow", "snowline", "roof"],
)
def test_dark_water_snow_and_roofs_are_valid(values):
    assert get_valid_fraction(values.clip(0, 255).astype(np.uint8)) == 1


def test_nodata_option_replaces_detection():
    black, gray = (np.where(COLLAR, fill, LAND + 0.5).astype(np.uint8) for fill in (0, 128))
    assert get_valid_fraction(black, nodata=np.nan) == 1
    assert get_valid_fraction(gray, nodata=128) == pytest.approx(1 - COLLAR.mean(), abs=0.001)
    assert not read_image(gray, 32, ReadOptions(nodata=128)).pixels[0, 0].any()


@pytest.mark.parametrize("fills", [(-10_000,), (-32_767, -32_768), (-999, 32_767), (0, 60_000)])
@pytest.mark.parametrize("blended_edge", [False, True])
def test_undeclared_fill_does_not_change_the_stretch(fills, blended_edge):
    values = (LAND * 2 + 400).astype(np.float32)
    expected = read_image(values, SIZE).pixels[100:]
    for index, fill in enumerate(fills):
        values[30 * index : 30 * index + 30] = fill
    if blended_edge:
        values[30 * len(fills)] = np.linspace(fills[-1], 600, SIZE)[:, None]
    actual = read_image(values, SIZE).pixels[100:]
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999
    assert actual.std() > (0.4 if blended_edge else 0.95) * expected.std()


@pytest.mark.real_data
def test_no_real_image_is_mostly_fill():
    paths = Path(os.environ["RSIC_DATA"]).glob("*/**/*")
    image_paths = [
        path for path in paths if re.search(r"/(imgs|RSICD_images|NWPU_images)/.*\.", str(path))
    ]
    fractions = np.array([get_valid_fraction(path) for path in image_paths])
    fill_count = (fractions < 1).sum()
    print(f"{fill_count} of {len(image_paths)} have fill, at most {1 - fractions.min():.0%}")
    assert fractions.min() > 0.5
