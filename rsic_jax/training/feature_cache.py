"""Caches the frozen backbone stages' output on disk."""

import errno
import logging
import os
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import jax
import numpy as np
from filelock import FileLock
from flax.traverse_util import flatten_dict
from tqdm import tqdm

from rsic_jax.data.augmentation import AugmentedViews
from rsic_jax.data.pipeline import InputLoader, collate_examples
from rsic_jax.model.caption_model import Variables, run_frozen_stages
from rsic_jax.model.config import ModelConfig
from rsic_jax.utils.cache import get_cache_directory
from rsic_jax.utils.hashing import compute_digest, compute_tensors_digest

BATCH_SIZE = 4

Key = TypeVar("Key")

log = logging.getLogger(__name__)


def create_input_loaders(
    views_by_key: Mapping[Key, AugmentedViews],
    model_config: ModelConfig,
    frozen: Variables,
    *,
    budget_gb: float,
    reserved_bytes: int = 0,
) -> dict[Key, InputLoader]:
    """Returns loaders of cached features if caching is faster and fits, and otherwise of pixels.

    Args:
        views_by_key: The data that needs loaders, under the keys of the result.
        model_config: Network hyperparameters.
        frozen: Variables of the frozen stages.
        budget_gb: Limit on the total size of all runs' cached features.
        reserved_bytes: Disk space to leave free, for checkpoints.
    """
    pixel_loaders: dict[Key, InputLoader] = {
        key: views.load_pixels for key, views in views_by_key.items()
    }
    # An accelerator runs the backbone faster than a disk reads its output.
    is_single_cpu_host = jax.default_backend() == "cpu" and jax.process_count() == 1
    if not (model_config.backbone.is_cacheable and is_single_cpu_host and budget_gb):
        return pixel_loaders
    cache = _FeatureCache(model_config, frozen)
    expected_sizes = {
        cache.get_path(views, view_index): len(views.dataset) * cache.record_bytes
        for views in views_by_key.values()
        for view_index in range(views.view_count)
    }
    required_gb = sum(expected_sizes.values()) / 1e9
    if required_gb > budget_gb:
        log.info(
            "The backbone will run at every step: its features need %.1f GB, which exceeds "
            "config.data.cache_gb=%g.",
            required_gb,
            budget_gb,
        )
        return pixel_loaders
    try:
        if _reserve_space(cache.directory, expected_sizes, budget_gb * 1e9, reserved_bytes):
            log.info("Caching %.1f GB of backbone features in %s", required_gb, cache.directory)
        return {key: cache.create_loader(views) for key, views in views_by_key.items()}
    except OSError as error:
        cache.discard_files()
        log.warning(
            "The backbone will run at every step, which is slower: cannot cache %.1f GB of "
            "features in %s (%s). Set RSIC_CACHE to a writable directory with more free space.",
            required_gb,
            cache.directory,
            error.strerror,
        )
        return pixel_loaders


class _FeatureCache:
    """One append-only file of fixed-size records for each split and view."""

    def __init__(self, model_config: ModelConfig, frozen: Variables) -> None:
        self.directory = get_cache_directory("features")
        self._open_files: list[BinaryIO] = []
        self._read_lock = threading.Lock()
        variables_digest = compute_tensors_digest(flatten_dict(frozen, sep="/"))
        self._backbone_digest = compute_digest(variables_digest, model_config.dtype)
        self._run_frozen_stages = partial(
            jax.jit(run_frozen_stages, static_argnums=0), model_config, jax.device_put(frozen)
        )
        size = model_config.backbone.image_size
        pixels = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
        shapes = jax.eval_shape(self._run_frozen_stages, {"pixels": pixels})
        self._record_dtype = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in shapes.items()])
        self.record_bytes = self._record_dtype.itemsize

    def get_path(self, views: AugmentedViews, view_index: int) -> Path:
        key = self._backbone_digest, *views.cache_key, view_index, str(self._record_dtype)
        return self.directory / f"{compute_digest(*key)}.features"

    def create_loader(self, views: AugmentedViews) -> InputLoader:
        """Computes any missing records, and returns a function that reads them."""
        files = [self._populate_file(views, index) for index in range(views.view_count)]

        def read_features(image_index: int, view_index: int) -> dict[str, np.ndarray]:
            with self._read_lock:
                files[view_index].seek(image_index * self.record_bytes)
                content = files[view_index].read(self.record_bytes)
            [record] = np.frombuffer(content, self._record_dtype)
            return {name: record[name] for name in self._record_dtype.names or ()}

        return read_features

    def discard_files(self) -> None:
        """Closes and deletes the files opened so far, to return their space to checkpoints."""
        for file in self._open_files:
            with suppress(OSError):  # closing retries the failed write
                file.close()
            with suppress(OSError):
                Path(file.name).unlink()

    def _populate_file(self, views: AugmentedViews, view_index: int) -> BinaryIO:
        """Completes the file and returns it open, so that eviction by another run is harmless."""
        path = self.get_path(views, view_index)
        with FileLock(path.with_suffix(".lock")):
            file = path.open("ab+")
            self._open_files.append(file)
            os.utime(path)
            record_count = path.stat().st_size // self.record_bytes
            if record_count == len(views.dataset):
                return file
            record_count -= record_count % BATCH_SIZE
            file.truncate(record_count * self.record_bytes)
            with tqdm(
                desc=f"Caching features, view {view_index + 1}",
                total=len(views.dataset),
                initial=record_count,
                leave=False,
                unit="image",
                disable=None,
            ) as progress_bar:
                for start in range(record_count, len(views.dataset), BATCH_SIZE):
                    records = self._compute_records(views, view_index, start)
                    file.write(records.tobytes())
                    progress_bar.update(len(records))
            file.flush()
            os.fsync(file.fileno())
        return file

    def _compute_records(self, views: AugmentedViews, view_index: int, start: int) -> np.ndarray:
        """Pads the last batch with its last image, so that the batch size is constant."""
        indices = np.arange(start, start + BATCH_SIZE).clip(max=len(views.dataset) - 1).tolist()
        inputs = collate_examples(views.load_pixels(index, view_index) for index in indices)
        records = np.empty(BATCH_SIZE, self._record_dtype)
        for name, x in self._run_frozen_stages(inputs).items():
            records[name] = x
        return records[: len(views.dataset) - start]


def _reserve_space(
    directory: Path, expected_sizes: Mapping[Path, int], budget_bytes: float, reserved_bytes: int
) -> int:
    """Evicts other runs' features, the least recently used first, until this run's fit.

    Args:
        directory: Directory of the feature files.
        expected_sizes: Size of each of this run's files when it is complete.
        budget_bytes: Limit on the total size of all feature files.
        reserved_bytes: Disk space to leave free.

    Returns:
        The number of bytes that remain to be written.

    Raises:
        OSError: If the features would not fit on the disk even after evicting all others.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "evicting.lock"):
        stats = {path: path.stat() for path in directory.glob("*.features")}
        total_bytes = sum(expected_sizes.values())
        written_bytes = sum(stats.pop(path).st_size for path in expected_sizes if path in stats)
        missing_bytes = max(0, total_bytes - written_bytes)
        spare_bytes = budget_bytes - total_bytes
        if missing_bytes:
            evictable_bytes = sum(stat.st_size for stat in stats.values())
            available_bytes = shutil.disk_usage(directory).free + evictable_bytes - reserved_bytes
            if available_bytes < missing_bytes:
                available_gb = max(0, available_bytes + written_bytes) / 1e9
                raise OSError(errno.ENOSPC, f"the disk has {available_gb:.1f} GB available")
            spare_bytes = min(spare_bytes, available_bytes - missing_bytes)
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
            spare_bytes -= stats[path].st_size
            if spare_bytes < 0:
                path.unlink(missing_ok=True)
    return missing_bytes
