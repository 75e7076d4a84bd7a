import numpy as np
import pytest

from rsic_jax.imagery import degradation


def test_degradation_is_seeded_and_always_changes_the_image():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    images = [degradation.degrade_image(pixels, np.random.default_rng(seed)) for seed in range(60)]
    assert {(image.shape, image.dtype.name) for image in images} == {(pixels.shape, "uint8")}
    assert not any(np.array_equal(image, pixels) for image in images)
    np.testing.assert_array_equal(
        degradation.degrade_image(pixels, np.random.default_rng(0)), images[0]
    )


@pytest.mark.parametrize("seed", range(5))
def test_degradations_have_their_stated_effect(seed):
    rng, image = np.random.default_rng(seed), np.full((32, 32, 3), [0.2, 0.5, 0.2], np.float32)
    assert np.ptp(degradation.convert_to_panchromatic(image, rng), axis=-1).max() == 0
    assert (degradation.darken(image, rng) < image).all()
    assert np.ptp(degradation.add_haze(image, rng)) < np.ptp(image)
    red, green, _ = degradation.remove_foliage_color(image, rng)[0, 0]
    assert red > green
    assert 0 < np.mean(degradation.mask_as_nodata(image, rng) == 0) < 0.45
