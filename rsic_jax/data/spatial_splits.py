"""Assigns splits so that no two of them cover the same ground."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from rsic_jax.data.footprints import (
    Footprints,
    find_overlaps,
    group_overlapping,
    read_footprints,
    sort_by_distance,
)
from rsic_jax.data.splits import SPLITS, UNUSED, assign_splits, count_held_out, shuffle_names

MIN_SPLIT_SIZE = 2  # CIDEr-D of a single image is always 0
MAX_SIZE_RATIO = 1.5  # of a held-out split to its target size, while smaller groups remain


def assign_spatial_splits(paths: Mapping[str, Path], seed: int) -> dict[str, str]:
    """Assigns about 80% of the images to train and 10% each to val and test.

    Overlapping images are assigned as a group. If there are too few groups, val and test are taken
    from opposite ends of the largest, and the images that overlap them become `UNUSED`.

    Args:
        paths: Image files by name.
        seed: Seed of the assignment.

    Returns:
        The split of each name. It is that of `assign_splits` if no images overlap, or if they
        cannot be separated, which `find_split_overlaps` then detects.
    """
    footprints = read_footprints(paths)
    overlap_groups = group_overlapping(footprints) if footprints else []
    if len(overlap_groups) == len(footprints):
        return assign_splits(paths, seed)
    group_by_name = {min(group): sorted(group) for group in overlap_groups}
    group_by_name |= {name: [name] for name in paths if name not in footprints}
    groups = [group_by_name[name] for name in shuffle_names(group_by_name, seed)]

    target_size = count_held_out(len(paths))
    min_size = min(target_size, MIN_SPLIT_SIZE)
    splits = dict.fromkeys(paths, "train")
    deficits = {}
    for split in "test", "val":
        names: list[str] = []
        for group in groups:
            fits = len(names) + len(group) <= MAX_SIZE_RATIO * target_size
            if len(names) < target_size and fits:
                names += group
        groups = _remove_groups(groups, names)
        required_size = max(min_size, target_size / 2)
        if len(names) < required_size and groups:
            smallest = min(groups, key=len)
            if len(smallest) <= len(paths) / len(SPLITS):
                names += smallest
                groups.remove(smallest)
        if len(names) < required_size:
            deficits[split] = target_size - len(names)
        splits |= dict.fromkeys(names, split)

    if deficits and groups and len(largest := max(groups, key=len)) > 1:
        splits |= _partition_group(footprints, shuffle_names(largest, seed), deficits)
    sizes = Counter(splits.values())
    return splits if all(sizes[name] >= min_size for name in SPLITS) else assign_splits(paths, seed)


def find_split_overlaps(footprints: Footprints, splits: Mapping[str, str]) -> dict[str, str]:
    """Maps each val or test image that overlaps an earlier one of `SPLITS` to one such image."""
    overlaps: dict[str, str] = {}
    for index, split in enumerate(SPLITS):
        earlier_names = _select_names(splits, SPLITS[:index])
        overlaps |= find_overlaps(footprints, _select_names(splits, [split]), earlier_names)
    return overlaps


def exclude_overlapping(
    footprints: Footprints, splits: Mapping[str, str], candidates: Iterable[str]
) -> dict[str, str]:
    """Returns `splits`, with `UNUSED` for each of `candidates` that overlaps another split."""
    result, candidates = dict(splits), list(candidates)
    for split in SPLITS:  # train is first, since it has the most images to spare
        names = [name for name in candidates if result[name] == split]
        other_names = _select_names(result, [other for other in SPLITS if other != split])
        result |= dict.fromkeys(find_overlaps(footprints, names, other_names), UNUSED)
    return result


def _partition_group(
    footprints: Footprints, names: list[str], sizes: Mapping[str, int]
) -> dict[str, str]:
    """Takes `sizes[split]` images for each split from the ends of one connected group."""
    splits, origin = dict.fromkeys(names, "train"), names[0]
    for split, size in sizes.items():
        remaining = _select_names(splits, ["train"])
        if remaining:
            origin = sort_by_distance(footprints, remaining, origin)[-1]
            splits |= dict.fromkeys(sort_by_distance(footprints, remaining, origin)[:size], split)
    return exclude_overlapping(footprints, splits, names)


def _select_names(splits: Mapping[str, str], selected: Iterable[str]) -> list[str]:
    selected = set(selected)
    return [name for name, split in splits.items() if split in selected]


def _remove_groups(groups: list[list[str]], names: list[str]) -> list[list[str]]:
    removed = set(names)
    return [group for group in groups if group[0] not in removed]
