"""Rasterizes the objects of a GeoJSON file, as QuPath exports it: in pixels from the image's top left corner."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...labels import IGNORE_NAME, Labels, normalize_label_name
from .outlines import Patch, Region, locate_region, rasterize_region

Polygon = list[Region]  # the exterior, and then the holes
CONTAINER_TYPES = ("root", "tile", "tmaCore", "tma_core")
MIN_CONTAINED_ANNOTATIONS = 2  # An outline around one other can be a duplicate or an overlapping object.


class Shape(NamedTuple):
    class_name: str
    is_detection: bool
    patch: Patch


def read_geojson_objects(path: Path, shape: tuple[int, ...], labels: Labels) -> list[tuple[str, Patch]]:
    """Return each object's class name and pixels. QuPath's class `Ignore*` is named `IGNORE_NAME`.

    Regions of interest are omitted: the class `Region*`, and annotations of no label that contain other objects.
    """
    content = json.loads(path.read_bytes())
    features = content.get("features", [content]) if isinstance(content, dict) else content
    if not isinstance(features, list) or not all(isinstance(item, dict) and "type" in item for item in features):
        raise InputError("expected a GeoJSON Feature, a list of them or a FeatureCollection. Export it from QuPath.")
    use_nuclei = not any(normalize_label_name(name) in ("cell", "cells") for name in labels)
    shapes = [item for feature in features for item in _read_shapes(feature, shape, use_nuclei)]
    if shapes and not any(item.patch.is_inside.any() for item in shapes):
        raise InputError(f"no outline lies in the {shape[1]}x{shape[0]} image. Export them in the image's own pixels.")
    shapes = [item for item in shapes if item.patch.is_inside.any()]
    objects = [item for item in shapes if item.class_name != IGNORE_NAME]
    boxes = np.array([[[part.start, -part.stop] for part in item.patch.box] for item in objects]).reshape(-1, 4)
    names = {IGNORE_NAME, *map(normalize_label_name, labels)}  # An annotated gland may hold detected nuclei.
    return [
        (item.class_name, item.patch)
        for item in shapes
        if normalize_label_name(item.class_name) in names or not _is_container(item, objects, boxes)
    ]


def _read_shapes(feature: dict[str, Any], shape: tuple[int, ...], use_nuclei: bool) -> Iterator[Shape]:
    """A detection is one object. Each polygon of an annotation is one, since QuPath merges annotations by class."""
    properties = feature.get("properties") or {}
    for child in properties.get("childObjects", ()):
        yield from _read_shapes(child, shape, use_nuclei)
    classification = properties.get("classification") or ""
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    object_type = properties.get("objectType") or properties.get("object_type") or ""
    if object_type in CONTAINER_TYPES or classification == "Region*":
        return
    name = IGNORE_NAME if normalize_label_name(classification.rstrip("*")) == IGNORE_NAME else classification
    is_detection = object_type in ("detection", "cell") or feature.get("id") in (
        "PathDetectionObject",
        "PathCellObject",
    )
    geometry = (use_nuclei and feature.get("nucleusGeometry")) or feature.get("geometry", feature)
    polygons = list(_list_polygons(geometry or {}))
    for group in filter(None, [polygons] if is_detection else [[polygon] for polygon in polygons]):
        yield Shape(name, is_detection, _rasterize_polygons(group, shape))


def _list_polygons(geometry: dict[str, Any]) -> Iterator[Polygon]:
    """Points and lines enclose no area, and are skipped."""
    for member in geometry.get("geometries", ()):
        yield from _list_polygons(member)
    coordinates = geometry.get("coordinates")
    for rings in {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry.get("type", "")) or ():
        if rings and rings[0]:
            yield [Region(np.array(ring, float)[:, :2] - 0.5, False, index > 0) for index, ring in enumerate(rings)]


def _rasterize_polygons(polygons: list[Polygon], shape: tuple[int, ...]) -> Patch:
    rows, columns = locate_region(np.concatenate([polygon[0].points for polygon in polygons]), shape)
    is_inside = np.zeros((len(rows), len(columns)), bool)
    for exterior, *holes in polygons:
        part = rasterize_region(exterior, rows, columns)
        for hole in holes:
            part &= ~rasterize_region(hole, rows, columns)
        is_inside |= part
    return Patch(np.s_[rows.start : rows.stop, columns.start : columns.stop], is_inside)


def _is_container(outer: Shape, objects: list[Shape], boxes: np.ndarray) -> bool:
    """`boxes` holds each object's top, negated bottom, left and negated right."""
    if outer.is_detection:
        return False
    (rows, columns), contained_count = outer.patch.box, 0
    for index in np.flatnonzero((boxes >= [rows.start, -rows.stop, columns.start, -columns.stop]).all(axis=1)):
        inner = objects[index]
        y, x = np.nonzero(inner.patch.is_inside)
        covered = outer.patch.is_inside[y + boxes[index, 0] - rows.start, x + boxes[index, 2] - columns.start]
        if covered.all() and 2 * len(y) < np.count_nonzero(outer.patch.is_inside):
            contained_count += 1
            is_child = inner.is_detection or (inner.class_name and not outer.class_name)
            if is_child or contained_count >= MIN_CONTAINED_ANNOTATIONS:
                return True
    return False
