"""Traces an object's outline along its pixels' edges, so that the polygon has exactly the object's area."""

import numpy as np
from scipy import ndimage

Ring = list[list[int]]  # closed, as [x, y], where the top left corner of the first pixel is [0, 0]
# A vertex's code has a bit for each object pixel around it: 1 top left, 2 top right, 4 bottom left, 8 bottom right.
# A diagonal pair (6 or 9) is two corners in one place.
CORNER_COUNTS = np.array([0, 1, 1, 0, 1, 0, 2, 1, 1, 2, 0, 1, 0, 1, 1, 0])


def trace_polygons(is_inside: np.ndarray, offset: tuple[int, int] = (0, 0)) -> list[list[Ring]]:
    """Return a valid polygon for each 4-connected part: its exterior, and then its holes. `offset` is (x, y)."""
    parts, part_count = ndimage.label(is_inside)
    return [trace_rings(parts == part, offset) for part in range(1, part_count + 1)]


def trace_rings(is_inside: np.ndarray, offset: tuple[int, int]) -> list[Ring]:
    """Sorted along a row or a column, consecutive pairs of corners are the ends of an edge."""
    padded = np.zeros((is_inside.shape[0] + 2, is_inside.shape[1] + 2), np.uint8)
    padded[1:-1, 1:-1] = is_inside
    pairs = padded[:, :-1] + 2 * padded[:, 1:]
    codes = (pairs[:-1] + 4 * pairs[1:]).ravel()
    vertices = np.repeat(np.arange(codes.size), CORNER_COUNTS[codes])
    y, x = np.divmod(vertices, pairs.shape[1])
    # At a diagonal pair, each ring turns around its background pixel. So no ring touches itself.
    order = np.arange(len(vertices))
    by_column = np.lexsort((np.where(codes[vertices] == 9, -order, order), y, x))
    partners = np.empty_like(order)
    partners[by_column] = by_column[order ^ 1]
    vertical_partners, points = partners.tolist(), np.column_stack([x + offset[0], y + offset[1]]).tolist()
    rings: list[Ring] = []
    visited: set[int] = set()
    for corner in range(0, len(points), 2):
        ring = []
        while corner // 2 not in visited:
            visited.add(corner // 2)
            ring += [points[corner], points[corner ^ 1]]
            corner = vertical_partners[corner ^ 1]
        if ring:
            rings.append([*ring, ring[0]][:: -1 if rings else 1])  # A hole winds the other way.
    return rings
