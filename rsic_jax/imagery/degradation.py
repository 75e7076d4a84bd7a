"""Augmentations that simulate what real imagery has and curated benchmarks lack.

Each one maps float32 [size, size, 3] values from 0 to 1 to an array of the same shape.
"""

import numpy as np
from PIL import Image

# Increment this whenever a seed would give other pixels, to invalidate cached features.
DEGRADATION_VERSION = 1
MAX_DEGRADATION_COUNT = 3  # per image


def _resize(image: np.ndarray, size: int) -> np.ndarray:
    resized = Image.fromarray(_quantize(image)).resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32) / 255


def _quantize(image: np.ndarray) -> np.ndarray:
    return (255 * image.clip(0, 1) + 0.5).astype(np.uint8)


def zoom_in(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulates a finer resolution. The crop keeps the center, where the subject usually is."""
    size = len(image)
    crop_size = round(size * rng.uniform(0.55, 0.85))
    top, left = rng.integers(0, size - crop_size + 1, 2)
    return _resize(image[top : top + crop_size, left : left + crop_size], size)


def remove_foliage_color(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulates the leaf-off season, by turning pixels brown in proportion to their greenness."""
    red, green, blue = np.moveaxis(image, -1, 0)
    greenness = np.maximum(0, green - np.maximum(red, blue) + 0.02)
    return image + greenness[..., None] * rng.uniform(0.8, 1.6) * np.array(
        [1.2, -0.2, 0.2], np.float32
    )


def convert_to_panchromatic(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gray = image @ rng.dirichlet([4, 4, 2]).astype(np.float32)
    return np.repeat(gray[..., None], 3, axis=-1)


def darken(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(0.35, 0.9) * image.clip(0, 1) ** rng.uniform(1, 1.6)


def add_haze(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    airlight = rng.uniform(0.5, 0.9) + rng.uniform(0, 0.06) * np.array([-1, 0, 1], np.float32)
    return image + rng.uniform(0.2, 0.55) * (airlight - image)


def stretch_contrast(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulates the percentile stretch that data of more than 8 bits gets."""
    low, high = np.quantile(image[::4, ::4], [0.02, 0.98]).tolist()
    stretched = (image - low) / max(high - low, 0.25)
    return image + rng.uniform(0.5, 1) * (stretched - image)


def reduce_resolution(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _resize(_resize(image, round(len(image) / rng.uniform(1.4, 3))), len(image))


def add_sensor_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image + rng.uniform(0.01, 0.04) * rng.standard_normal((*image.shape[:2], 1), np.float32)


def mask_as_nodata(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blackens a half-plane that covers up to 40% of the image, as at the edge of a scene."""
    angle, (rows, columns) = rng.uniform(0, 2 * np.pi), np.indices(image.shape[:2]) / len(image)
    distance = (rows - 0.5) * np.sin(angle) + (columns - 0.5) * np.cos(angle)
    return image * (distance < rng.uniform(0.1, 0.4))[..., None]


# In the order of image formation, with their relative frequencies.
_WEIGHT_BY_DEGRADATION = {
    zoom_in: 3,
    remove_foliage_color: 2,
    add_haze: 1,
    convert_to_panchromatic: 3,
    reduce_resolution: 3,
    add_sensor_noise: 1,
    stretch_contrast: 2,
    darken: 2,
    mask_as_nodata: 2,
}


def degrade_image(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies one to `MAX_DEGRADATION_COUNT` random degradations to uint8 [size, size, 3]."""
    degradations, weights = zip(*_WEIGHT_BY_DEGRADATION.items(), strict=True)
    count = rng.integers(1, MAX_DEGRADATION_COUNT + 1)
    indices = rng.choice(len(weights), count, replace=False, p=np.divide(weights, sum(weights)))
    image = pixels.astype(np.float32) / 255
    for index in sorted(indices):
        image = degradations[index](image, rng)
    return _quantize(image)
