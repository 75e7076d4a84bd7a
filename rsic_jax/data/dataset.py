"""The interface through which training reads a split."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class ExampleId(NamedTuple):
    """Identifies an image across data sets: UCM and Sydney both have a file named 1.tif."""

    dataset: str
    filename: str


class CaptionDataset(Protocol):
    """One split of one data set, with random access.

    Attributes:
        fingerprint: A digest of the images and their preprocessing, for cache keys.
    """

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def get_id(self, index: int) -> ExampleId: ...

    def get_captions(self, index: int) -> Sequence[str]: ...

    def read_image(self, index: int) -> np.ndarray:
        """Returns uint8 [image_size, image_size, 3]. It must be thread-safe."""
