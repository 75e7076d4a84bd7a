"""Several data sets as one, and the images that they share."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from PIL import Image

from rsic_jax.data.dataset import CaptionDataset, ExampleId
from rsic_jax.data.pipeline import InputLoader
from rsic_jax.imagery.dihedral import VIEW_COUNTS, apply_dihedral_transform
from rsic_jax.utils.hashing import compute_digest
from rsic_jax.utils.prefetch import map_with_prefetch

THUMBNAIL_SIZE = 24
MIN_DUPLICATE_CORRELATION = 0.95
CHUNK_SIZE = 1024  # rows of the correlation matrix in memory at a time


class MixedDataset:
    """A `CaptionDataset` that concatenates the same split of named data sets.

    Attributes:
        parts: The data sets by name. A run's only data set has the name "".
        index_ranges: The indices that each of them has here.
    """

    def __init__(self, parts: Mapping[str, CaptionDataset]) -> None:
        self.parts = parts
        self.fingerprint = compute_digest([part.fingerprint for part in parts.values()])
        stops = accumulate(map(len, parts.values()))
        self.index_ranges = {
            name: range(stop - len(parts[name]), stop)
            for name, stop in zip(parts, stops, strict=True)
        }

    def __len__(self) -> int:
        return sum(map(len, self.index_ranges.values()))

    def get_id(self, index: int) -> ExampleId:
        name, local_index = self._locate_index(index)
        return self.parts[name].get_id(local_index)._replace(dataset=name)

    def get_captions(self, index: int) -> Sequence[str]:
        name, local_index = self._locate_index(index)
        return self.parts[name].get_captions(local_index)

    def read_image(self, index: int) -> np.ndarray:
        name, local_index = self._locate_index(index)
        return self.parts[name].read_image(local_index)

    def concatenate_loaders(self, loaders: Mapping[str, InputLoader]) -> InputLoader:
        """Returns a loader for these indices, given one for each of `parts`."""

        def load_input(image_index: int, view_index: int) -> dict[str, np.ndarray]:
            name, local_index = self._locate_index(image_index)
            return loaders[name](local_index, view_index)

        return load_input

    def _locate_index(self, index: int) -> tuple[str, int]:
        for name, indices in self.index_ranges.items():
            if indices.start <= index < indices.stop:
                return name, index - indices.start
        raise IndexError(f"index={index} is out of range for {len(self)} images")


def find_shared_images(training: MixedDataset, held_out: Sequence[MixedDataset]) -> list[int]:
    """Returns the training images that another data set has in one of its `held_out` splits.

    Public data sets redistribute images resized and recompressed, so thumbnails are compared
    instead of bytes, in all eight orientations. Duplicates within one data set are not returned.
    """
    if len(training.parts) == 1:
        return []
    thumbnails, shared_indices = _compute_thumbnails(training), set()
    for split in filter(len, held_out):
        held_out_thumbnails = _compute_thumbnails(split)
        for name, indices in split.index_ranges.items():
            other_indices = np.setdiff1d(np.arange(len(training)), training.index_ranges[name])
            matches = _match_thumbnails(thumbnails[other_indices], held_out_thumbnails[indices])
            shared_indices.update(other_indices[matches].tolist())
    return sorted(shared_indices)


def _compute_thumbnails(dataset: CaptionDataset) -> np.ndarray:
    """Returns [images, size, size] of unit norm, without the gradients that plain scenes share."""

    def compute_thumbnail(index: int) -> np.ndarray:
        gray = Image.fromarray(dataset.read_image(index)).convert("L").convert("F")
        thumbnail = gray.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
        background = thumbnail.resize((4, 4), Image.Resampling.BOX)
        background = background.resize(thumbnail.size, Image.Resampling.BILINEAR)
        detail = np.asarray(thumbnail) - np.asarray(background)
        return detail / (np.linalg.norm(detail) + 1e-3)

    return np.stack(list(map_with_prefetch(compute_thumbnail, range(len(dataset)))))


def _match_thumbnails(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns whether each of `queries` matches any of `targets`."""
    views = [
        apply_dihedral_transform(targets.transpose(1, 2, 0), i) for i in range(max(VIEW_COUNTS))
    ]
    columns = np.concatenate(views, axis=-1).reshape(THUMBNAIL_SIZE**2, -1)
    chunks = np.array_split(queries.reshape(len(queries), -1), len(queries) // CHUNK_SIZE + 1)
    correlations = np.concatenate([(chunk @ columns).max(axis=1) for chunk in chunks])
    return correlations >= MIN_DUPLICATE_CORRELATION
