"""Computes the ground footprints of georeferenced images, and which of them overlap.

GDAL, Shapely and SciPy are imported only if an image is georeferenced.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import DecompressionBombError
from PIL.TiffImagePlugin import TiffImageFile

from rsic_jax.imagery.image_files import detect_driver, has_gdal_sidecars
from rsic_jax.imagery.pillow_raster import DECODE_ERRORS, GDAL_TIFF_TAGS
from rsic_jax.imagery.raster import suppress_warnings
from rsic_jax.utils.errors import UserError

if TYPE_CHECKING:
    from rsic_jax.imagery.georeferencing import GeoGrid

# Footprints shrink by this many pixels on each side, so that adjacent tiles do not intersect.
INSET_PIXELS = 0.25
SEGMENTS_PER_SIDE = 32  # a straight edge is curved in longitude and latitude

Footprints = Mapping[str, Any]  # Shapely geometries in longitude and latitude, by image name


def read_footprints(paths: Mapping[str, Path]) -> Footprints:
    """Returns the footprints of the readable images in `paths` that have a position on Earth."""
    footprints = {}
    for name, path in paths.items():
        try:
            if _may_be_georeferenced(path):
                from rsic_jax.imagery.gdal_raster import GdalRaster

                with closing(GdalRaster(path)) as raster:
                    footprints[name] = _compute_footprint(raster.get_grid())
        except UserError:  # not georeferenced, or unreadable, which `check_dataset` reports
            continue
    return footprints


def group_overlapping(footprints: Footprints) -> list[list[str]]:
    """Returns the connected components of the overlap graph.

    They come from the union of the footprints, since the graph can have quadratically many edges.
    """
    import shapely
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # A footprint has two parts if it crosses the antimeridian.
    parts, image_indices = shapely.get_parts(list(footprints.values()), return_index=True)
    regions = shapely.get_parts(shapely.union_all(parts))
    points = shapely.STRtree(shapely.point_on_surface(parts))
    region_indices, part_indices = points.query(regions, "intersects")
    edges = image_indices[part_indices], len(footprints) + region_indices
    node_count = len(footprints) + len(regions)
    graph = coo_array((np.ones(len(part_indices)), edges), shape=(node_count, node_count))
    groups: dict[int, list[str]] = {}
    for name, label in zip(
        footprints, connected_components(graph, directed=False)[1], strict=False
    ):
        groups.setdefault(label, []).append(name)
    return list(groups.values())


def find_overlaps(
    footprints: Footprints, names: Iterable[str], other_names: Iterable[str]
) -> dict[str, str]:
    """Maps each of `names` that overlaps any of `other_names` to one such image."""
    queries, targets = ([n for n in group if n in footprints] for group in (names, other_names))
    if not queries or not targets:
        return {}
    import shapely

    tree = shapely.STRtree([footprints[name] for name in targets])
    # Unlike `query`, this returns one match for each footprint, however many overlap it.
    pairs, distances = tree.query_nearest(
        [footprints[name] for name in queries], return_distance=True, all_matches=False
    )
    return {queries[query]: targets[target] for query, target in pairs.T[distances == 0]}


def sort_by_distance(footprints: Footprints, names: list[str], origin: str) -> list[str]:
    """Sorts `names` by the distance of their footprints from that of `origin`."""
    import shapely

    points = shapely.point_on_surface([footprints[name] for name in (origin, *names)])
    longitude, latitude = np.radians(shapely.get_coordinates(points)).T
    radius = np.cos(latitude)
    vectors = np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)])
    distances = np.linalg.norm(vectors[:, 1:] - vectors[:, :1], axis=0)
    millimeters = np.round(distances * 6.4e9)  # so that rounding errors do not decide ties
    return [name for _, name in sorted(zip(millimeters, names, strict=True))]


def _may_be_georeferenced(path: Path) -> bool:
    driver = detect_driver(path)
    if driver in ("VRT", "JP2OpenJPEG") or has_gdal_sidecars(path):
        return True
    if driver != "GTiff":
        return False
    try:
        with suppress_warnings(), TiffImageFile(path) as image:
            return any(tag in image.tag_v2 for tag in GDAL_TIFF_TAGS)
    except (*DECODE_ERRORS, DecompressionBombError):  # a TIFF that only GDAL reads
        return True


def _compute_footprint(grid: "GeoGrid") -> Any:
    import shapely

    from rsic_jax.imagery.outlines import compute_outline, split_at_antimeridian

    inset = INSET_PIXELS
    pixel_box = shapely.box(inset, inset, grid.width - inset, grid.height - inset)
    pixel_box = shapely.segmentize(pixel_box, max(grid.width, grid.height) / SEGMENTS_PER_SIDE)
    outline = compute_outline(grid, shapely.get_coordinates(pixel_box).tolist()).buffer(0)
    pixel_degrees = np.sqrt(outline.area / (grid.width * grid.height))
    return shapely.union_all(split_at_antimeridian(outline.simplify(pixel_degrees * inset / 10)))
