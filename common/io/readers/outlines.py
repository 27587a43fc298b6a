"""Rasterizes Aperio ImageScope XML annotations, the format of MoNuSeg's outlines."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from ...errors import InputError

POLYGON, RECTANGLE, ELLIPSE = "0", "1", "2"  # The other region types are arrows, rulers and counters.


class Region(NamedTuple):
    points: np.ndarray  # (n, 2), as 0-based x and y. For an ellipse, corners of its bounding box.
    is_ellipse: bool
    is_negative: bool


class Patch(NamedTuple):
    """One object's pixels, as a bool array for the part `box` of the image."""

    box: tuple[slice, slice]
    is_inside: np.ndarray


def read_outlines(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Return True where a pixel's centre is inside a region."""
    return draw_patches(read_outline_objects(path, shape), shape) != 0


def draw_patches(patches: Iterable[Patch], shape: tuple[int, ...]) -> np.ndarray:
    """Return int32 ids from 1. Where objects overlap, the later one takes precedence."""
    ids = np.zeros(shape, np.int32)
    for object_id, patch in enumerate(patches, 1):
        ids[patch.box][patch.is_inside] = object_id
    return ids


def read_outline_objects(path: Path, shape: tuple[int, ...]) -> Iterator[Patch]:
    """Yield the pixels whose centres are inside each positive region. The first centre is (1, 1), as in MoNuSeg."""
    root = ElementTree.parse(path).getroot()
    if root.tag != "Annotations":
        raise InputError(f"its root element is <{root.tag}>, expected Aperio's <Annotations>. Export the mask as PNG.")
    layers = [list(filter(None, map(_parse_region, layer.iter("Region")))) for layer in root]
    # A negative region applies to its own layer, or to all layers if its own has no positive region.
    shared = [region for layer in layers if all(region.is_negative for region in layer) for region in layer]
    for layer in layers:
        yield from _rasterize_layer(layer + shared, shape)


def _parse_region(element: ElementTree.Element) -> Region | None:
    """Return None for a region that encloses no area."""
    vertices = element.iter("Vertex")  # Their decimal separator follows the writer's locale.
    points = np.array([[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices])
    region_type = element.get("Type", POLYGON)
    if region_type not in (POLYGON, RECTANGLE, ELLIPSE) or len(points) < (3 if region_type == POLYGON else 2):
        return None
    if region_type == RECTANGLE and len(set(points[:, 0])) <= 2:  # Two corners, or four in any order.
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    is_negative = element.get("NegativeROA", "0").lower() in ("1", "true")
    return Region(points - 1, region_type == ELLIPSE and len(points) <= 4, is_negative)


def _rasterize_layer(regions: list[Region], shape: tuple[int, ...]) -> Iterator[Patch]:
    """Yield each positive region minus the negative ones. A positive region inside another one's hole is kept."""
    positives = [region for region in regions if not region.is_negative]
    negatives = [region for region in regions if region.is_negative]
    is_hole = [any(_encloses(positive, negative) for positive in positives) for negative in negatives]
    for positive in positives:
        rows, columns = locate_region(positive.points, shape)
        inside = rasterize_region(positive, rows, columns)
        for negative, hole in zip(negatives, is_hole, strict=True):
            excluded = rasterize_region(negative, rows, columns)
            if not (hole and _encloses(negative, positive) and excluded[inside].all()):
                inside &= ~excluded
        yield Patch(np.s_[rows.start : rows.stop, columns.start : columns.stop], inside)


def locate_region(points: np.ndarray, shape: tuple[int, ...]) -> tuple[range, range]:
    """Return the rows and columns of the image that a region with these `points` can cover."""
    left, top = np.clip(np.floor(points.min(axis=0)), 0, shape[::-1]).astype(int)
    right, bottom = np.clip(np.floor(points.max(axis=0)) + 1, 0, shape[::-1]).astype(int)
    return range(top, bottom), range(left, right)


def _encloses(outer: Region, inner: Region) -> bool:
    """Return whether the bounding box of `inner` is strictly inside that of `outer`."""
    return bool((outer.points.min(axis=0) < inner.points).all() and (inner.points < outer.points.max(axis=0)).all())


def rasterize_region(region: Region, rows: range, columns: range) -> np.ndarray:
    y, x = np.array(rows)[:, None], np.array(columns)
    if region.is_ellipse:
        radii = np.ptp(region.points, axis=0) / 2
        centre = region.points.min(axis=0) + radii
        return ((x - centre[0]) * radii[1]) ** 2 + ((y - centre[1]) * radii[0]) ** 2 < radii.prod() ** 2
    # The even-odd rule: each edge that crosses a row toggles the pixels to its right.
    (x0, y0), (x1, y1) = region.points.T, np.roll(region.points, 1, axis=0).T
    row, edge = np.nonzero((y0 < y) != (y1 < y))
    crossing = x0[edge] + (row + rows.start - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    column = np.clip(np.floor(crossing) + 1 - columns.start, 0, len(columns)).astype(int)
    toggles = np.zeros((len(rows), len(columns) + 1), bool)
    np.logical_xor.at(toggles, (row, column), True)
    return np.logical_xor.accumulate(toggles, axis=1)[:, :-1]
