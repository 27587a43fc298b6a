"""Separates touching objects: a marker-controlled watershed of the network's distance channel."""

import math

import numpy as np
from scipy import ndimage

from ..settings import Settings

# A logit is stored as the byte floor(logit * LOGIT_STEPS) + ZERO_LOGIT, which keeps its sign exactly.
LOGIT_STEPS, ZERO_LOGIT = 16, 128
MARKER_DISTANCE = 0.4
MIN_DIAMETER_FRACTION = 0.4  # of `Settings.object_diameter`
MIN_MARKER_FRACTION = 0.2  # of the minimum object area
MAX_HOLE_RATIO = 2  # of the enclosing object's area. A gland's lumen can exceed its epithelium.
FLOOD_LEVEL_COUNT = 8


def quantize_logits(logits: np.ndarray) -> np.ndarray:
    return (np.floor(logits * LOGIT_STEPS) + ZERO_LOGIT).clip(0, 255).astype(np.uint8)


def compute_min_area(settings: Settings) -> float:
    """Return the area, in network pixels, below which an object is discarded."""
    diameter = settings.object_diameter or settings.instance_radius or 0
    return math.pi / 4 * (MIN_DIAMETER_FRACTION * diameter) ** 2


def separate_objects(foreground: np.ndarray, distances: np.ndarray, min_area: float) -> np.ndarray:
    """Return int32 ids (H, W), not consecutive, from a bool `foreground` and the quantized distance logits."""
    foreground, distances = np.pad(foreground, 1), np.pad(distances, 1)  # so that every pixel has four neighbours
    marker_level = int(quantize_logits(np.array(math.log(MARKER_DISTANCE / (1 - MARKER_DISTANCE)))))
    ids, marker_count = ndimage.label(foreground & (distances >= marker_level))
    remove_small_objects(ids, MIN_MARKER_FRACTION * min_area)
    flood_markers(ids, foreground, distances, marker_level)
    is_unmarked = foreground & (ids == 0)
    ids[is_unmarked] = ndimage.label(is_unmarked)[0][is_unmarked] + marker_count
    fill_holes(ids, remove_small_objects(ids, min_area))
    return ids[1:-1, 1:-1]


def remove_small_objects(ids: np.ndarray, min_area: float) -> np.ndarray:
    """Clear the objects below `min_area` in place, and return each id's area."""
    is_object = ids != 0
    values = ids[is_object]
    areas = np.bincount(values, minlength=1)
    ids[is_object] = values * (areas >= min_area)[values]
    return areas


def list_neighbour_indices(indices: np.ndarray, width: int) -> np.ndarray:
    """Return the flat indices (4, n) of the pixels that share an edge with those at `indices`."""
    return indices + np.array([-width, -1, 1, width])[:, None]


def flood_markers(ids: np.ndarray, foreground: np.ndarray, heights: np.ndarray, top_level: int) -> None:
    """Grow the markers in `ids` over `foreground` in place, downhill: a pixel joins its highest labelled neighbour.

    SciPy's `watershed_ift` floods by height differences, which puts the boundaries on slopes instead of in valleys.
    """
    flat_ids, flat_heights, width = ids.ravel(), heights.ravel(), ids.shape[1]
    pending = np.flatnonzero(foreground & (ids == 0))
    is_open = np.zeros(ids.size, bool)
    for level in [*np.linspace(top_level, top_level - 3 * LOGIT_STEPS, FLOOD_LEVEL_COUNT), 0]:
        front = pending[flat_heights[pending] >= level]
        is_open[front] = True
        while front.size:
            neighbours = list_neighbour_indices(front, width)
            ranks = (flat_heights[neighbours] + np.int16(1)) * (flat_ids[neighbours] != 0)
            is_reached = ranks.any(axis=0)
            front, neighbours, ranks = front[is_reached], neighbours[:, is_reached], ranks[:, is_reached]
            flat_ids[front] = flat_ids[neighbours[ranks.argmax(axis=0), np.arange(front.size)]]
            is_open[front] = False
            front = np.unique(neighbours[is_open[neighbours]])
        pending = pending[flat_ids[pending] == 0]


def fill_holes(ids: np.ndarray, areas: np.ndarray) -> None:
    """Fill, in place, each background region that one object encloses. `ids` has a border of background."""
    regions, region_count = ndimage.label(ids == 0)
    indices = np.flatnonzero(regions > 1)  # Region 1 holds the border.
    holes, neighbours = regions.ravel()[indices], ids.ravel()[list_neighbour_indices(indices, ids.shape[1])]
    highest, lowest = np.zeros(region_count + 1, ids.dtype), np.full(region_count + 1, len(areas), ids.dtype)
    np.maximum.at(highest, holes, neighbours.max(axis=0))
    np.minimum.at(lowest, holes, np.where(neighbours == 0, len(areas), neighbours).min(axis=0))
    is_filled = (lowest == highest) & (np.bincount(holes, minlength=len(highest)) <= MAX_HOLE_RATIO * areas[highest])
    ids.ravel()[indices] = (highest * is_filled)[holes]


def expand_objects(ids: np.ndarray) -> np.ndarray:
    """Return `ids` with each background pixel given the highest id in its 3 x 3 neighbourhood."""
    padded = np.pad(ids, 1)
    rows = np.maximum(np.maximum(padded[:-2], padded[2:]), padded[1:-1])
    return np.where(ids == 0, np.maximum(np.maximum(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1]), ids)


def renumber_objects(ids: np.ndarray) -> np.ndarray:
    """Return int32 ids from 1 without gaps, in the order of the old ones."""
    is_used = np.zeros(ids.max(initial=0) + 1, bool)
    is_used[ids] = True
    is_used[0] = False
    return is_used.cumsum(dtype=np.int32)[ids]


def compute_diameters(ids: np.ndarray) -> np.ndarray:
    """Return the diameter in pixels of the disc with each object's area."""
    areas = np.bincount(ids[ids != 0])
    return 2 * np.sqrt(areas[areas > 0] / np.pi)
