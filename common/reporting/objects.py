"""Measures each object of an id array, as a row of `objects.csv` and as a GeoJSON feature in QuPath's format."""

import json
import math
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io.label_colours import COLOURS
from ..utils.atomic import atomic_write

# Each measurement's column in pixels, its column in µm, and its power of the pixel size.
MEASUREMENTS = (
    ("centroid_x", "centroid_x_um", 1),
    ("centroid_y", "centroid_y_um", 1),
    ("area_pixels", "area_um2", 2),
    ("perimeter_pixels", "perimeter_um", 1),
    ("major_axis_pixels", "major_axis_um", 1),
    ("minor_axis_pixels", "minor_axis_um", 1),
)
OBJECT_COLUMNS = ("object_id", *(row[0] for row in MEASUREMENTS), *(row[1] for row in MEASUREMENTS), "touches_edge")


class MeasuredObject(NamedTuple):
    """`row` has those of `OBJECT_COLUMNS` that are known, as numbers. `polygons` are in full-resolution pixels."""

    row: dict[str, float]
    polygons: list[Any]


def measure_objects(
    ids: np.ndarray,
    pixel_size: float | None,
    offset: tuple[int, int] = (0, 0),
    selected_ids: Container[int] | None = None,
    downsample: float = 1,
    bounds: tuple[float, float, float, float] | None = None,
) -> Iterator[MeasuredObject]:
    """Yield the objects of `ids` (H, W) in the order of their ids.

    Args:
        ids: 0 for background. Memory grows with the highest id.
        pixel_size: µm per full-resolution pixel, or None.
        offset: the (x, y) of the array's top left corner, in full-resolution pixels.
        selected_ids: the ids to measure. By default, all.
        downsample: full-resolution pixels per pixel of `ids`.
        bounds: the left, top, right and bottom for `touches_edge`, in full-resolution pixels. By default the array's.
    """
    from scipy import ndimage

    from ..postprocessing.contours import trace_polygons

    bounds = bounds or (*offset, offset[0] + ids.shape[1] * downsample, offset[1] + ids.shape[0] * downsample)
    for object_id, box in enumerate(ndimage.find_objects(ids), 1):
        if box is None or (selected_ids is not None and object_id not in selected_ids):
            continue
        is_inside = ids[box] == object_id
        top, bottom = (offset[1] + edge * downsample for edge in (box[0].start, box[0].stop))
        left, right = (offset[0] + edge * downsample for edge in (box[1].start, box[1].stop))
        x, y, *sizes = (
            value * downsample**power
            for value, (_, _, power) in zip(measure_shape(is_inside), MEASUREMENTS, strict=True)
        )
        values = list(zip([x + left, y + top, *sizes], MEASUREMENTS, strict=True))
        row = {"object_id": object_id} | {name: round(value, 2) for value, (name, _, _) in values}
        if pixel_size is not None:
            row |= {name: round(value * pixel_size**power, 4) for value, (_, name, power) in values}
        margin = min(left - bounds[0], top - bounds[1], bounds[2] - right, bounds[3] - bottom)
        row["touches_edge"] = int(margin < downsample / 2)
        if downsample == 1:
            polygons = trace_polygons(is_inside, (int(left), int(top)))
        else:
            polygons = [
                [(np.multiply(ring, downsample) + np.array([left, top])).round(2).tolist() for ring in polygon]
                for polygon in trace_polygons(is_inside)
            ]
        yield MeasuredObject(row, polygons)


def measure_shape(is_inside: np.ndarray) -> tuple[float, ...]:
    """Return the values of `MEASUREMENTS`. The axes are those of the ellipse with the same second moments."""
    y, x = np.nonzero(is_inside)
    area = len(x)
    mean_x, mean_y = int(x.sum()) / area, int(y.sum()) / area
    dx, dy = x - mean_x, y - mean_y
    xx, yy, xy = float(dx @ dx) / area, float(dy @ dy) / area, float(dx @ dy) / area
    major, minor = (4 * math.sqrt(max((xx + yy + sign * math.hypot(xx - yy, 2 * xy)) / 2, 0)) for sign in (1, -1))
    # Crofton's formula over four directions. The length of the pixels' edges is 27% too high for a disc.
    straight, diagonal = (
        4 * area - 2 * sum(int(np.count_nonzero(first & second)) for first, second in pairs)
        for pairs in (
            [(is_inside[1:], is_inside[:-1]), (is_inside[:, 1:], is_inside[:, :-1])],
            [(is_inside[1:, 1:], is_inside[:-1, :-1]), (is_inside[1:, :-1], is_inside[:-1, 1:])],
        )
    )
    return mean_x + 0.5, mean_y + 0.5, area, math.pi / 8 * (straight + diagonal / math.sqrt(2)), major, minor


def build_feature(measured: MeasuredObject, label: str) -> dict[str, Any]:
    """Return a QuPath detection. It has no `id`, because QuPath requires a UUID there."""
    polygons, classification = measured.polygons, {"name": label, "color": list(COLOURS[0])}
    is_single = len(polygons) == 1
    return {
        "type": "Feature",
        "geometry": {
            "type": "Polygon" if is_single else "MultiPolygon",
            "coordinates": polygons[0] if is_single else polygons,
        },
        "properties": {"objectType": "detection", "classification": classification, "measurements": measured.row},
    }


def write_geojson(path: Path, objects: Iterable[MeasuredObject], label: str) -> int:
    """Stream `objects` to a FeatureCollection with one feature on each line, and return their number."""
    object_count = 0
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for object_count, measured in enumerate(objects, 1):
            feature = json.dumps(build_feature(measured, label), separators=(",", ":"), allow_nan=False)
            file.write(("\n" if object_count == 1 else ",\n") + feature)
        file.write("\n]}\n")
    return object_count


def read_geojson_properties(path: Path) -> Iterator[dict[str, Any]]:
    """Stream the features' properties from an unedited file of `write_geojson`, without parsing the geometry."""
    with path.open(encoding="ascii") as file:
        for line in file:
            if properties := line.partition('"properties":')[2]:
                yield json.loads(properties.rstrip(",\n").removesuffix("}"))
