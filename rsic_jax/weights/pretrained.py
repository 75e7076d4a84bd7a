"""Converted backbone weights, as files and in the cache."""

import logging
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax.traverse_util import unflatten_dict

from rsic_jax.model.backbones import BACKBONES
from rsic_jax.model.backbones.base import ALL_STAGES
from rsic_jax.model.caption_model import Variables
from rsic_jax.utils.cache import get_cache_directory
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.hashing import compute_digest
from rsic_jax.utils.hub import (
    HUB_WEIGHTS_FILENAME,
    DownloadError,
    get_hub_cache_directory,
    is_hub_id,
)
from rsic_jax.utils.outputs import OutputKind
from rsic_jax.utils.tensor_files import Tensors, read_tensor_metadata, read_tensors, write_tensors
from rsic_jax.weights.conversion import convert_state_dict
from rsic_jax.weights.sidecars import (
    list_sidecars,
    read_normalization,
    read_version_1_normalization,
)
from rsic_jax.weights.sources import (
    DOWNLOAD_MEGABYTES,
    PINNED_REVISIONS,
    download_weights,
    find_weights_file,
    read_state_dict,
)

_VARIANT_KEY = "rsic_resnet"  # metadata key that marks a converted file and names its backbone
_CHECKSUM_KEY, _CONVERTER_VERSION_KEY = "crc32", "converter_version"
# Version 1 wrote neither of those keys, used no pinned revision, and ignored most sidecar settings.
_CONVERTER_VERSION = "2"
CONVERTED_BACKBONE = OutputKind(
    "a converted backbone", lambda path: _VARIANT_KEY in read_tensor_metadata(path)
)

log = logging.getLogger(__name__)


class PretrainedBackbone(NamedTuple):
    """The variables of all stages of a backbone.

    Attributes:
        variant: The backbone's name in the registry.
        tensors: Variables by Flax path.
        converter_version: Version of the converter that produced them.
    """

    variant: str
    tensors: Tensors
    converter_version: str = _CONVERTER_VERSION

    def get_variables(self, stages: range = ALL_STAGES) -> Variables:
        """Returns the variables of `stages` as Flax collections."""
        stage_names = [BACKBONES[self.variant].module_class.stage_names[i] for i in stages]
        tensors = {path: x for path, x in self.tensors.items() if path.split("/")[1] in stage_names}
        return unflatten_dict(tensors, sep="/")

    def save(self, path: Path) -> None:
        metadata = {
            _VARIANT_KEY: self.variant,
            "format_version": "1",
            _CONVERTER_VERSION_KEY: self.converter_version,
            _CHECKSUM_KEY: _compute_checksum(self.tensors),
        }
        write_tensors(path, self.tensors, metadata)


def load_pretrained(source: str) -> PretrainedBackbone:
    """Loads a backbone, and converts an outdated cache entry again.

    Args:
        source: A hub id or an absolute path, as `resolve_source` returns.
    """
    if not is_hub_id(source):
        return _read_weights(find_weights_file(source), source)
    cached = _read_cache_entry(source)
    if cached and cached.converter_version == _CONVERTER_VERSION:
        return cached
    try:
        return convert_from_hub(source)
    except DownloadError as error:
        if cached:
            log.warning("Using an earlier release's conversion of %s. %s", source, error)
            return cached
        revision = PINNED_REVISIONS.get(source, "main")
        raise DownloadError(
            f"{error}\nOr download https://huggingface.co/{source}/resolve/{revision}/"
            f"{HUB_WEIGHTS_FILENAME} and the JSON files beside it on another machine, and give "
            "that file instead of the hub id. For training, set config.model.weights to it."
        ) from error


def load_from_hub(hub_id: str) -> PretrainedBackbone:
    """Returns the cached conversion of any version, and uses the network only if there is none."""
    return _read_cache_entry(hub_id) or convert_from_hub(hub_id)


def convert_from_hub(hub_id: str, *, use_version_1: bool = False) -> PretrainedBackbone:
    """Downloads and converts a backbone, and replaces its cache entry if the cache is writable.

    Args:
        hub_id: The repository.
        use_version_1: Whether to reproduce converter version 1, whose output a stored model file
            may have been trained on.
    """
    size = f" ({DOWNLOAD_MEGABYTES[hub_id]:,} MB)" if hub_id in DOWNLOAD_MEGABYTES else ""
    log.info("Fetching the backbone %s%s from the Hugging Face hub, once.", hub_id, size)
    path = download_weights(hub_id)
    if use_version_1:
        statistics = read_version_1_normalization(path)
        variant, tensors = convert_state_dict(read_state_dict(path), hub_id, **statistics)
        backbone = PretrainedBackbone(variant, tensors, converter_version="1")
    else:
        backbone = _read_weights(path, hub_id)
    cache_path = get_backbone_cache_path(hub_id)
    try:
        backbone.save(cache_path)
    except OSError as error:
        log.warning(
            "Cannot cache the backbone in %s: %s. To convert it only once, set RSIC_CACHE to a "
            "writable directory with free space.",
            cache_path.parent,
            error.strerror,
        )
    return backbone


def get_backbone_cache_path(hub_id: str) -> Path:
    return get_cache_directory("backbones") / f"{compute_digest(hub_id)}.safetensors"


def list_source_paths(source: str) -> list[Path]:
    """Returns the files and directories that `load_pretrained(source)` converts from."""
    if is_hub_id(source):
        return [get_hub_cache_directory()]
    path = find_weights_file(source)
    return [Path(source), path, *list_sidecars(path)]


def _read_cache_entry(hub_id: str) -> PretrainedBackbone | None:
    """Returns None if the cache entry is absent, inaccessible or corrupt."""
    path = get_backbone_cache_path(hub_id)
    try:
        return _read_converted_file(path)
    except OSError:
        return None
    except UserError:
        log.warning("The cached backbone %s is corrupt, and will be replaced.", path)
        return None


def _read_weights(path: Path, source: str) -> PretrainedBackbone:
    if CONVERTED_BACKBONE.matches(path):
        return _read_converted_file(path)
    statistics = read_normalization(path, source)
    return PretrainedBackbone(*convert_state_dict(read_state_dict(path), source, **statistics))


def _read_converted_file(path: Path) -> PretrainedBackbone:
    tensors, metadata = read_tensors(path)
    checksum = _compute_checksum(tensors)
    if _VARIANT_KEY not in metadata or metadata.get(_CHECKSUM_KEY, checksum) != checksum:
        raise UserError(f"{path} is corrupt. Convert or copy it again.")
    converter_version = metadata.get(_CONVERTER_VERSION_KEY, "1")
    return PretrainedBackbone(metadata[_VARIANT_KEY], tensors, converter_version)


def _compute_checksum(tensors: Tensors) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(tensors[name]).data, checksum)
    return str(checksum)
