"""HD95 and surface Dice from surface points. MONAI's distance transform visits every voxel of the bounding box."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from ..utils.cpu_count import get_usable_cpu_count

Search = tuple[KDTree, np.ndarray]  # one surface's tree, and the other surface's points to query it with

SEARCH_TOLERANCES = (2, 0.3, 0.03, 0)  # the fraction by which each round may overestimate a distance
MIN_PARALLEL_POINT_COUNT = 20_000
SPACING_PRECISION = 1e-6  # relative; NIfTI stores float32, so two 1 mm voxels can measure just over 2 mm


def extract_surfaces(mask: np.ndarray, ids: Sequence[int]) -> list[np.ndarray]:
    """For each id, return the indices of its pixels that have a neighbour of another id or lie on the array's edge."""
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:
        return [points[:, ::-1] for points in extract_surfaces(mask.T, ids)]
    interior = np.zeros(mask.shape, bool)
    centre = (slice(1, -1),) * mask.ndim
    interior[centre] = True
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            interior[centre] &= mask[centre] == mask[(*centre[:axis], shifted, *centre[axis + 1 :])]
    interior |= mask == 0
    indices = np.unravel_index(np.flatnonzero(~interior), mask.shape)
    points, point_ids = np.column_stack(indices), mask[indices]
    return [points[point_ids == id] for id in ids]


def build_searches(
    reference: np.ndarray, prediction: np.ndarray, spacing: Sequence[float] | None = None
) -> list[Search]:
    """Return the nearest-neighbour searches in both directions between two surfaces from `extract_surfaces`."""
    if spacing is not None:
        reference, prediction = reference * np.array(spacing), prediction * np.array(spacing)
    directions = (reference, prediction), (prediction, reference)
    return [(KDTree(targets, leafsize=64, balanced_tree=False), points) for targets, points in directions]


def query_distances(tree: KDTree, points: np.ndarray, **options: float) -> np.ndarray:
    workers = get_usable_cpu_count() if len(points) > MIN_PARALLEL_POINT_COUNT else 1
    return tree.query(points, workers=workers, **options)[0]


def compute_distance_percentile95(searches: Sequence[Search]) -> float:
    """Return the 95th percentile of the distances from the points of all `searches` to their trees.

    An exact search is slow for an outlier far from the organ. So each round bounds the distances more tightly,
    and drops those that can no longer change the percentile. The result is exact.
    """
    sizes = [len(points) for _, points in searches]
    lower_bounds, upper_bounds = np.zeros(sum(sizes)), np.zeros(sum(sizes))
    pending = np.ones(sum(sizes), bool)
    for tolerance in SEARCH_TOLERANCES:
        parts = zip(searches, np.split(pending, np.cumsum(sizes[:-1], dtype=int)), strict=True)
        distances = [query_distances(tree, points[part], eps=tolerance) for (tree, points), part in parts]
        upper_bounds[pending] = np.concatenate(distances)
        lower_bounds[pending] = upper_bounds[pending] / (1 + tolerance)
        low, high = np.percentile(lower_bounds, 95, method="lower"), np.percentile(upper_bounds, 95, method="higher")
        pending &= (lower_bounds < upper_bounds) & (upper_bounds >= low) & (lower_bounds <= high)
    return float(np.percentile(upper_bounds, 95))


def compute_hd95(searches: Sequence[Search], pooled: bool = False) -> float:
    """Return the 95th percentile of the distances between two surfaces, or NaN if either is empty.

    It is the larger of the two directions, as in MONAI, or with `pooled` that of both together, as in the papers.
    """
    if not all(len(points) for _, points in searches):
        return np.nan
    if pooled:
        return compute_distance_percentile95(searches)
    return max(compute_distance_percentile95([search]) for search in searches)


def compute_surface_dice(searches: Sequence[Search], tolerance: float) -> float:
    """Return the fraction of both surfaces' points that are at most `tolerance` from the other surface.

    Every point has equal weight, as in MONAI's default. It is 0 if one surface is empty, and NaN if both are.
    """
    sizes = [len(points) for _, points in searches]
    if not all(sizes):
        return 0.0 if any(sizes) else np.nan
    limit = max(tolerance * (1 + SPACING_PRECISION), 1e-12)  # the tree's bound is exclusive
    distances = [query_distances(tree, points, distance_upper_bound=limit) for tree, points in searches]
    return float(np.isfinite(np.concatenate(distances)).mean())
