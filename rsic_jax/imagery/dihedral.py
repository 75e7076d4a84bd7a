"""The eight symmetries of a square. Overhead imagery has no preferred orientation."""

import numpy as np

VIEW_COUNTS = (1, 2, 4, 8)  # the transforms with an index below each of these form a group
_FLIP_COLUMNS, _FLIP_ROWS, _TRANSPOSE = 1, 2, 4


def apply_dihedral_transform(image: np.ndarray, index: int) -> np.ndarray:
    """Returns transform `index`, from 0 (the identity) to 7, of a [height, width, ...] array."""
    if index & _FLIP_COLUMNS:
        image = image[:, ::-1]
    if index & _FLIP_ROWS:
        image = image[::-1]
    return image.swapaxes(0, 1) if index & _TRANSPOSE else image
