"""Checks a data set, and prepares it with the TFDS builder in a content-addressed cache."""

import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rsic_jax.data.annotations import Annotations
from rsic_jax.data.builder import AerialCaptions
from rsic_jax.data.check import check_dataset
from rsic_jax.data.dataset import ExampleId
from rsic_jax.data.manifest import DatasetManifest
from rsic_jax.data.splits import SPLITS
from rsic_jax.imagery.read_options import ReadOptions
from rsic_jax.utils.cache import build_cache_entry, get_cache_directory, is_complete_entry
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.files import NOT_WRITABLE_ERRNOS
from rsic_jax.utils.hashing import compute_digest
from rsic_jax.utils.temporary_paths import get_literal_path, get_temporary_directory

# Increment this whenever the same files would give other pixels, to invalidate the cache.
PREPROCESSING_VERSION = 2
SIZE_SAMPLE_COUNT = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedSplit:
    """A `CaptionDataset` whose images are in `records`, a TFDS random-access data source."""

    fingerprint: str
    records: Any
    ids: list[ExampleId]
    captions: list[list[str]]

    def __len__(self) -> int:
        return len(self.ids)

    def get_id(self, index: int) -> ExampleId:
        return self.ids[index]

    def get_captions(self, index: int) -> Sequence[str]:
        return self.captions[index]

    def read_image(self, index: int) -> np.ndarray:
        return self.records[index]["image"]

    def compute_median_source_size(self) -> float:
        """Returns the median side of the image files before resizing, in pixels."""
        indices = range(0, len(self), max(1, len(self) // SIZE_SAMPLE_COUNT))
        return float(np.median([self.records[index]["side"] for index in indices]))


def prepare_splits(
    annotations: Annotations, manifest: DatasetManifest, image_size: int, options: ReadOptions
) -> dict[str, PreparedSplit]:
    """Returns the splits by name. Data that is already in the cache is not checked again.

    Raises:
        UserError: If `check_dataset` finds a problem, or the cache cannot be written.
    """
    settings = PREPROCESSING_VERSION, image_size, options.bands, options.value_range, options.nodata
    check_inputs = annotations.name, annotations.has_given_splits, annotations.errors
    cache_key = compute_digest(settings, check_inputs, list(manifest.items()))
    directory = get_cache_directory("data") / cache_key
    try:
        _build_entry(directory, annotations, image_size, options)
    except OSError as error:
        if error.errno not in NOT_WRITABLE_ERRNOS:
            raise
        log.warning(
            "Cannot write to %s: %s. The data is prepared in a temporary directory. To prepare it "
            "only once, set RSIC_CACHE to a writable directory.",
            directory.parent,
            error.strerror,
        )
        directory = get_temporary_directory() / "data" / cache_key
        _build_entry(directory, annotations, image_size, options)

    splits = {}
    builder = AerialCaptions(annotations, image_size, options, get_literal_path(directory))
    for split, records in builder.as_data_source().items():
        entries = {name: entry for name, entry in manifest.items() if entry["split"] == split}
        splits[split] = PreparedSplit(
            fingerprint=compute_digest(settings, [entry["image"] for entry in entries.values()]),
            records=records,
            ids=[ExampleId(annotations.name, filename) for filename in entries],
            captions=[entry["captions"] for entry in entries.values()],
        )
    return splits


def _build_entry(
    directory: Path, annotations: Annotations, image_size: int, options: ReadOptions
) -> None:
    if is_complete_entry(directory):  # needs no lock, so the cache may be read-only
        return
    with build_cache_entry(directory) as temporary_path:
        if temporary_path is None:
            return
        report = check_dataset(annotations, options)
        report.raise_on_problems(annotations.source)
        for note in report.notes:
            log.info("Note: %s", note)
        image_count = sum(len(annotations.get_split(split)) for split in SPLITS)
        log.info("Preparing %s images in %s", f"{image_count:,}", directory)
        builder = AerialCaptions(annotations, image_size, options, get_literal_path(temporary_path))
        _run_builder(builder, directory.parent)


def _run_builder(builder: AerialCaptions, cache_directory: Path) -> None:
    try:
        with redirect_stdout(None):  # TFDS prints its progress there
            builder.download_and_prepare()
    except (OSError, RuntimeError) as error:  # ArrayRecord raises RuntimeError for a failed write
        raise UserError(
            f"Cannot prepare the data in {cache_directory}: {str(error).split(';')[0]}\n"
            "Free some space, or set RSIC_CACHE to another directory."
        ) from error
