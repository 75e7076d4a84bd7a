import logging

import jax
import numpy as np
import pytest
import rasterio
from PIL import Image

from rsic_jax import Captioner, UserError
from rsic_jax.imagery.dihedral import apply_dihedral_transform
from rsic_jax.inference.decoding_options import DecodingOptions


@pytest.fixture(scope="module")
def image_paths(tiny_run):
    return sorted((tiny_run / "scenes/images").iterdir())[:5]


def test_paths_images_and_arrays_give_the_same_caption(captioner, image_paths):
    with Image.open(image_paths[0]) as image:
        first, *others = captioner.caption(
            [image_paths[0], str(image_paths[0]), image, np.array(image)]
        )
    assert others == [first] * 3
    assert first.attention.shape == (1, len(first.words), 4, 4)
    np.testing.assert_allclose(first.attention.sum((2, 3)), 1, rtol=1e-5)
    assert 0 < max(other.confidence for other in first.alternatives) <= first.confidence <= 1


def test_batch_size_and_order_do_not_change_captions_or_recompile(captioner, image_paths, caplog):
    batched = captioner.caption(image_paths)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert captioner.caption(image_paths[::-1]) == batched[::-1]
        assert [captioner.caption([path])[0] for path in image_paths] == batched
        assert captioner.caption([]) == []
    assert not caplog.records


def test_two_views_are_invariant_to_horizontal_flips(captioner, image_paths):
    pixels = captioner.read_image(image_paths[0]).pixels
    caption, mirrored = captioner.caption([pixels, apply_dihedral_transform(pixels, 1)])
    assert (mirrored.text, mirrored.confidence) == (caption.text, pytest.approx(caption.confidence))


def test_ensemble_of_identical_models_matches_one_model(tiny_run, captioner, image_paths):
    [caption] = Captioner.load(tiny_run, tiny_run).caption(image_paths[:1], attention=False)
    [expected] = captioner.caption(image_paths[:1], attention=False)
    assert caption.text == expected.text
    assert caption.confidence == pytest.approx(expected.confidence, rel=1e-4)


def test_beam_argument_resets_decoding_options(tiny_run, captioner):
    assert captioner.decoding_options == DecodingOptions(
        beam_count=4, use_mbr=True, view_count=2, temperature=1.5, average_heads=True
    )
    assert Captioner.load(tiny_run, beam=2).decoding_options == DecodingOptions(
        beam_count=2, use_mbr=False, view_count=1, temperature=1, average_heads=False
    )
    options = Captioner.load(tiny_run, beam=2, consensus=True, views=8).decoding_options
    assert (options.beam_count, options.use_mbr, options.view_count) == (2, True, 8)


@pytest.mark.parametrize(
    ("shape", "gsd", "message"),
    [
        ((32, 32), 10, "distance of 10 m/pixel; the maximum for this model is 2 m/pixel"),
        ((400, 400), 0.5, "covers 200.*`rsic map`"),
        ((32, 32), 0.01, "minimum side"),
        ((16, 64), 0.5, "aspect ratio"),
    ],
)
def test_unsuitable_geotiff_is_rejected(captioner, tiny_run, tmp_path, shape, gsd, message):
    transform = rasterio.Affine(gsd, 0, 500_000, 0, -gsd, 6_650_000)
    profile = {"crs": "EPSG:32633", "transform": transform, "dtype": "uint8"}
    with rasterio.open(path := tmp_path / "a.tif", "w", "GTiff", *shape, 3, **profile) as file:
        file.write(np.full((3, *shape[::-1]), 90, np.uint8))
    with Image.open(path) as image:
        for source in path, image:
            with pytest.raises(UserError, match=message):
                captioner.caption([source])
    assert Captioner.load(tiny_run, image_check=False).read_image(path).width == shape[0]


def test_elongated_array_is_rejected(captioner):
    with pytest.raises(UserError, match="128 x 32 pixels; the maximum aspect ratio is 2:1"):
        captioner.caption([np.full((32, 128, 3), 90, np.uint8)])


def test_image_that_is_mostly_fill_gets_an_empty_caption(captioner, image_paths):
    pixels = captioner.read_image(image_paths[0]).pixels
    pixels[:20] = 0
    empty, other = captioner.caption([pixels, image_paths[0]])
    assert (empty.text, empty.confidence, empty.unfamiliar, empty.alternatives) == ("", 0, True, [])
    assert [other] == captioner.caption(image_paths[:1])


def test_invalid_arguments_raise_user_error(captioner, image_paths, tmp_path):
    with pytest.raises(UserError, match="list of images"):
        captioner.caption(image_paths[0])
    with pytest.raises(UserError, match=r"absent\.png is missing"):
        captioner.caption([tmp_path / "absent.png"])
    with pytest.raises(UserError, match="is not a run"):
        Captioner.load(tmp_path)
