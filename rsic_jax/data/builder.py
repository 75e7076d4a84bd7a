"""The TFDS builder for every data set that `read_annotations` reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tqdm import tqdm

from rsic_jax.data.annotations import Annotations, Example
from rsic_jax.data.images import read_image
from rsic_jax.data.splits import SPLITS
from rsic_jax.imagery.read_options import ReadOptions
from rsic_jax.utils.prefetch import map_with_prefetch

SHARD_BYTES = 200_000_000  # TFDS keeps a shard in memory while it writes it


class AerialCaptions(tfds.core.ShardBasedBuilder):
    """Images that are decoded and resized once, in the order of their annotations.

    `GeneratorBasedBuilder` would need TensorFlow for a split of more than 1 GB. TFDS derives a
    directory name from the class name, so renaming it requires a new `PREPROCESSING_VERSION`.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self, annotations: Annotations, image_size: int, options: ReadOptions, data_dir: Path
    ) -> None:
        self._annotations, self._image_size, self._options = annotations, image_size, options
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        # Raw bytes: `features.Image` would import TensorFlow, and decode at every step.
        shape, encoding = (self._image_size, self._image_size, 3), tfds.features.Encoding.BYTES
        features = {
            "image": tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding=encoding),
            "filename": tfds.features.Text(),
            "captions": tfds.features.Sequence(tfds.features.Text()),
            "side": np.float32,  # of a square with the area that the image had before resizing
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _shard_iterators_per_split(
        self, dl_manager: tfds.download.DownloadManager
    ) -> dict[str, list[Callable[[], Iterator]]]:
        shard_size = math.ceil(SHARD_BYTES / (3 * self._image_size**2))
        return {
            split: [
                partial(self._generate_records, examples[start : start + shard_size])
                for start in range(0, len(examples), shard_size)
            ]
            for split in SPLITS
            if (examples := self._annotations.get_split(split))
        }

    def _generate_records(
        self, examples: Sequence[Example]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        read_path = partial(read_image, size=self._image_size, options=self._options)
        images = map_with_prefetch(read_path, (example.path for example in examples))
        progress_bar = tqdm(
            images, "Writing a shard", len(examples), leave=False, unit="image", disable=None
        )
        for index, (example, image) in enumerate(zip(examples, progress_bar, strict=True)):
            record = {
                "image": image.pixels,
                "filename": example.filename,
                "captions": list(example.captions),
                "side": np.float32(np.sqrt(image.width * image.height)),
            }
            yield index, record
