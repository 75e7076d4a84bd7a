from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import rasterio
from rasterio.warp import transform

from rsic_jax.data.annotations import read_annotations
from rsic_jax.data.check import check_splits
from rsic_jax.data.footprints import group_overlapping, read_footprints
from rsic_jax.data.manifest import restore_recorded_examples
from rsic_jax.data.splits import assign_splits


def write_tile(path, x, y, crs="EPSG:32611", pixel_size=1):
    grid = rasterio.Affine(pixel_size, 0, x, 0, -pixel_size, y)
    with rasterio.open(path, "w", "GTiff", 16, 16, 3, crs, grid, "uint8") as dataset:
        dataset.write(np.ones((3, 16, 16), np.uint8))
    return path


def write_dataset(directory, offsets):
    for index, (x, y) in enumerate(offsets):
        write_tile(directory / f"{index}.tif", 500_000 + x, 4_000_000 + y)
    rows = "".join(f"{index}.tif,a field\n" for index in range(len(offsets)))
    (directory / "captions.csv").write_text("file,caption\n" + rows)
    return read_annotations(directory)


def test_adjacent_tiles_get_the_nonspatial_splits(tmp_path):
    annotations = write_dataset(tmp_path, [(16 * x, 16 * y) for x in range(5) for y in range(4)])
    splits = {example.filename: example.split for example in annotations.examples}
    assert splits == assign_splits(splits, 0)
    assert not check_splits(annotations).problems


@pytest.mark.parametrize(
    ("offsets", "min_train_count"),
    [
        ([(100 * x + shift, 0) for x in range(20) for shift in (0, 15)], 32),
        ([(8 * x, 8 * y) for x in range(10) for y in range(10)], 55),
    ],
    ids=["pairs", "connected grid"],
)
def test_assigned_splits_do_not_overlap(tmp_path, offsets, min_train_count):
    annotations = write_dataset(tmp_path, offsets)
    splits = [example.split for example in annotations.examples]
    for (first, first_split), (second, second_split) in combinations(
        zip(offsets, splits, strict=True), 2
    ):
        if np.abs(np.subtract(first, second)).max() < 16:
            assert first_split == second_split or "unused" in (first_split, second_split)
    sizes = Counter(splits)
    assert sizes["val"] == sizes["test"] == len(offsets) // 10
    assert sizes["train"] >= min_train_count
    saved = {
        e.filename: {"split": "val", "captions": ["<s> a field"]} for e in annotations.examples
    }
    restored = restore_recorded_examples(annotations, saved).examples
    assert {(e.split, e.captions) for e in restored} == {("val", ("<s> a field",))}


def test_inseparable_and_given_splits_are_reported(tmp_path):
    assert "overlap too much" in check_splits(write_dataset(tmp_path, [(0, 0)] * 20)).problems[0]
    (tmp_path / "captions.csv").write_text("file,caption,split\n0.tif,a,train\n1.tif,b,test")
    [problem] = check_splits(read_annotations(tmp_path)).problems
    assert "1.tif (test) overlaps 0.tif (train)" in problem


def test_overlap_across_crss_and_the_antimeridian(tmp_path):
    [x], [y] = transform("EPSG:32611", "EPSG:3857", [500_008], [4_000_000])
    tiles = {
        "a": (500_000, 4_000_000),
        "b": (x, y, "EPSG:3857"),
        "c": (179.995, 10, "EPSG:4326", 0.001),
        "d": (-179.995, 10, "EPSG:4326", 0.001),
        "e": (0, 10, "EPSG:4326", 0.001),
    }
    paths = {name: write_tile(tmp_path / f"{name}.tif", *tile) for name, tile in tiles.items()}
    assert group_overlapping(read_footprints(paths)) == [["a", "b"], ["c", "d"], ["e"]]
