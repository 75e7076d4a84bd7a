"""The fixed set of augmented views of each image. Being fixed, their features can be cached."""

from dataclasses import dataclass

import numpy as np

from rsic_jax.data.dataset import CaptionDataset
from rsic_jax.imagery.degradation import DEGRADATION_VERSION, degrade_image
from rsic_jax.imagery.dihedral import apply_dihedral_transform


@dataclass(frozen=True)
class AugmentedViews:
    """A data set with several views of each image.

    Attributes:
        dataset: The images.
        view_count: Views per image. View i has dihedral transform i.
        degraded_fraction: Fraction of all views that `degrade_image` is also applied to.
    """

    dataset: CaptionDataset
    view_count: int = 1
    degraded_fraction: float = 0.0

    @property
    def cache_key(self) -> tuple:
        """Identifies the pixels of every view."""
        if not self.degraded_fraction:
            return (self.dataset.fingerprint,)
        return self.dataset.fingerprint, self.degraded_fraction, DEGRADATION_VERSION

    def load_pixels(self, image_index: int, view_index: int) -> dict[str, np.ndarray]:
        """An `InputLoader`. Its result depends only on its arguments."""
        pixels = apply_dihedral_transform(self.dataset.read_image(image_index), view_index)
        rng = np.random.default_rng([image_index, view_index])
        if rng.random() < self.degraded_fraction:
            pixels = degrade_image(pixels, rng)
        return {"pixels": pixels}
