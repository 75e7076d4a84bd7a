"""A record of a data set's exact contents, which detects changes and preserves assigned splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from rsic_jax.data.annotations import Annotations
from rsic_jax.data.exclusions import is_empty_caption
from rsic_jax.data.footprints import read_footprints
from rsic_jax.data.spatial_splits import exclude_overlapping
from rsic_jax.imagery.image_files import list_source_files
from rsic_jax.text.markers import remove_markers
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.hashing import compute_digest, compute_file_digest
from rsic_jax.utils.prefetch import map_with_prefetch


class ManifestEntry(TypedDict):
    """One image. The keys are stored in a run's data.json."""

    split: str
    image: str  # a digest of the file's bytes; empty if it is unreadable
    captions: list[str]


DatasetManifest = dict[str, ManifestEntry]  # by filename, in the order of the annotations


def build_manifest(annotations: Annotations) -> DatasetManifest:
    examples = annotations.examples
    digests = map_with_prefetch(_compute_image_digest, (example.path for example in examples))
    return {
        example.filename: ManifestEntry(
            split=example.split, image=digest, captions=list(example.captions)
        )
        for example, digest in zip(examples, digests, strict=True)
    }


def merge_manifests(manifests: Mapping[str, DatasetManifest]) -> DatasetManifest:
    """Prefixes each filename with its data set's name, unless that is empty."""
    return {
        f"{name}/{filename}" if name else filename: entry
        for name, manifest in manifests.items()
        for filename, entry in manifest.items()
    }


def select_dataset_entries(manifest: DatasetManifest, name: str) -> DatasetManifest:
    """Inverts `merge_manifests` for one data set."""
    prefix = f"{name}/" if name else ""
    return {key.removeprefix(prefix): x for key, x in manifest.items() if key.startswith(prefix)}


def diff_manifests(saved: DatasetManifest, current: DatasetManifest) -> Iterator[str]:
    """Yields one description per difference."""
    for name, entry in current.items():
        if name not in saved:
            yield f"{name} is new"
            continue
        if entry["image"] != saved[name]["image"]:
            yield f"{name} is another image" if entry["image"] else f"{name} cannot be read"
        if not _are_equivalent_captions(entry["captions"], saved[name]["captions"]):
            yield f"{name} has other captions"
        if entry["split"] != saved[name]["split"]:
            yield f"{name} moved from {saved[name]['split']} to {entry['split']}"
    yield from (f"{name} was removed" for name in saved if name not in current)


def find_leaked_images(saved: DatasetManifest, current: DatasetManifest) -> list[str]:
    """Returns the names in `current` of images in the training split of `saved`.

    Images that `saved` itself has in both its training split and another are not returned.
    """
    digests = {entry["image"] for entry in saved.values() if entry["split"] == "train"}
    digests -= {entry["image"] for entry in saved.values() if entry["split"] in ("val", "test")}
    return [name for name, entry in current.items() if entry["image"] in digests]


def apply_saved_splits(annotations: Annotations, saved: DatasetManifest) -> Annotations:
    """Keeps the images of `saved` in their splits, where reassignment could move them to test."""
    if annotations.has_given_splits or not saved:
        return annotations
    split_by_digest = {entry["image"]: entry["split"] for entry in saved.values()}
    paths = {example.filename: example.path for example in annotations.examples}
    saved_splits = {
        name: split_by_digest.get(_compute_image_digest(path)) for name, path in paths.items()
    }
    splits = {x.filename: saved_splits[x.filename] or x.split for x in annotations.examples}
    if new_names := [name for name, split in saved_splits.items() if split is None]:
        splits = exclude_overlapping(read_footprints(paths), splits, new_names)
    examples = tuple(replace(x, split=splits[x.filename]) for x in annotations.examples)
    return replace(annotations, examples=examples)


def restore_recorded_examples(annotations: Annotations, saved: DatasetManifest) -> Annotations:
    """Returns `annotations` with the assigned splits and the caption text that a run started with.

    Captions that were edited since are kept, so that `diff_manifests` reports them.
    """
    examples = []
    for example in annotations.examples:
        if entry := saved.get(example.filename):
            if not annotations.has_given_splits:
                example = replace(example, split=entry["split"])
            if _are_equivalent_captions(list(example.captions), entry["captions"]):
                example = replace(example, captions=tuple(entry["captions"]))
        examples.append(example)
    return replace(annotations, examples=tuple(examples))


def _compute_image_digest(path: Path) -> str:
    try:
        return compute_digest(*map(compute_file_digest, list_source_files(path)))
    except (UserError, OSError):
        return ""  # `check_dataset` reports every such file


def _are_equivalent_captions(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two caption lists differ only in markers and empty captions."""

    def normalize_captions(captions: Sequence[str]) -> list[str]:
        return [text for text in map(remove_markers, captions) if not is_empty_caption(text)]

    return first == second or normalize_captions(first) == normalize_captions(second)
