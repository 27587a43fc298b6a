"""The segmentation of a slide, which is too large for an array, and the measurements and files made from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..io.images import RgbImage
from ..io.pyramid_writer import write_pyramid
from ..io.readers.slide import Slide
from ..io.regions import Region
from ..io.sparse_grid import TILE_SIZE, SparseGrid
from ..io.writers import write_mask
from ..labels import Labels
from .objects import MeasuredObject, measure_objects
from .planes import compute_pixel_centres, create_image_view
from .preview import IMAGE_SIZE, write_preview

MAX_BATCH_PIXELS = 3000**2  # Objects are measured in parts of this size, and a larger one on a coarser grid.
PANEL_GAP = 8  # pixels


@dataclass
class SlideResults:
    """The results on the grid that was segmented, which is `downsample` times coarser than full resolution.

    Args:
        slide: the open slide.
        pixel_size: its µm per full-resolution pixel, or None.
        labels: the model's labels.
        grid: label ids, or provisional object ids.
        bounds: the segmented area of `grid`.
        downsample: full-resolution pixels per pixel of `grid`.
        final_ids: the object id for each value of `grid`, or None if the weights separate no objects.
        boxes: the objects' bounding boxes (N, 4) on `grid`, in the order of their ids.
        overview: `bounds` as RGB at a low resolution, if it has been read.
    """

    slide: Slide
    pixel_size: float | None
    labels: Labels
    grid: SparseGrid
    bounds: Region
    downsample: int
    final_ids: np.ndarray | None
    boxes: np.ndarray | None
    overview: np.ndarray | None

    def measure_labels(self) -> list[dict[str, Any]]:
        """Return the rows of `measurements.csv`, with areas in full-resolution pixels."""
        bounds, counts = self.bounds, self._pixel_counts
        edges = (
            bounds._replace(right=bounds.left + 1),
            bounds._replace(left=bounds.right - 1),
            bounds._replace(bottom=bounds.top + 1),
            bounds._replace(top=bounds.bottom - 1),
        )
        edge_values = np.concatenate([self.grid.read(edge).ravel() for edge in edges])
        rows = []
        for label, label_id in self.labels.items():
            count = int(counts[label_id] if self.boxes is None else counts[1:].sum())
            row = {
                "label": label,
                "area_pixels": count * self.downsample**2,
                "area_percent": 100 * count / bounds.area,
                "touches_edge": bool(label_id in edge_values if self.boxes is None else edge_values.any()),
            }
            rows.append(row if self.boxes is None else row | {"object_count": len(self.boxes)})
        return rows

    @cached_property
    def _pixel_counts(self) -> np.ndarray:
        """The area on the grid of each label id or object id, at that index."""
        counts = np.zeros(256 if self.boxes is None else len(self.boxes) + 1, np.int64)
        for tile in self.grid.list_tiles():
            values = self.grid.read(tile)
            np.add.at(counts, self._convert_to_ids(values[values != 0]), 1)
        return counts

    def _convert_to_ids(self, values: np.ndarray) -> np.ndarray:
        return values if self.final_ids is None else self.final_ids[values]

    def measure_objects(self) -> Iterator[MeasuredObject]:
        """Yield the objects in the order of their ids, in full-resolution coordinates."""
        assert self.boxes is not None
        for object_ids, area in group_objects(self.boxes):
            step = math.ceil(math.sqrt(area.area / MAX_BATCH_PIXELS))
            ids = self._convert_to_ids(self.grid.read(area, step)) - np.uint32(object_ids.start - 1)
            ids[ids > len(object_ids)] = 0  # The subtraction has wrapped the lower ids around.
            offset = area.left * self.downsample, area.top * self.downsample
            bounds = self.bounds.upsample(self.downsample)
            for measured in measure_objects(ids, self.pixel_size, offset, None, self.downsample * step, bounds):
                measured.row["object_id"] += object_ids.start - 1
                yield measured

    def _sample_grid(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        return self.grid.sample(rows // self.downsample, columns // self.downsample)

    def _sample_mask(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        values = self._sample_grid(rows, columns)
        return values if values is None or len(self.labels) > 1 else (values != 0) * np.uint8(255)

    def write_mask(self, path: Path) -> None:
        """Write a pyramidal TIFF, or a PNG of a slide that fits in memory: 0 and 255 for one label, else ids."""
        if path.suffix == ".png":
            mask = np.zeros(self.slide.shape, np.uint8)
            for tile in self.grid.list_tiles():
                part = tile.upsample(self.downsample).intersect(self.slide.levels[0].bounds)
                values = self._sample_mask(np.arange(part.top, part.bottom), np.arange(part.left, part.right))
                mask[part.get_slices()] = 0 if values is None else values
            write_mask(path, mask, RgbImage(np.broadcast_to(np.uint8(0), (*mask.shape, 3))), self.labels)
        else:
            write_pyramid(path, self._sample_mask, self.slide.shape, np.dtype(np.uint8), self.pixel_size)

    def write_instances(self, path: Path) -> None:
        def sample_ids(rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
            values = self._sample_grid(rows, columns)
            return None if values is None else self._convert_to_ids(values)

        dtype = np.dtype(np.uint16 if len(self._pixel_counts) <= 2**16 else np.uint32)
        write_pyramid(path, sample_ids, self.slide.shape, dtype, self.pixel_size)

    def write_preview(self, path: Path, rows: list[dict[str, Any]]) -> None:
        """Draw the segmented area and, if it is large, the part with the most foreground beside it."""
        tiles = self.grid.list_tiles() if max(self.bounds.shape) > 2 * IMAGE_SIZE else []
        pixels, values = self._create_overview(IMAGE_SIZE - (TILE_SIZE + PANEL_GAP) * bool(tiles))
        if tiles:
            detail = max(tiles, key=lambda tile: np.count_nonzero(self.grid.read(tile)))
            pixels = join_panels(pixels, self.slide.read_region(detail, self.downsample))
            values = join_panels(values, self.grid.read(detail))
        ids = self._convert_to_ids(values)
        write_preview(path, ids, RgbImage(pixels), self.labels, rows, None if self.boxes is None else ids)

    def _create_overview(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels and the grid's values of the segmented area, resized to fit a square of `size`."""
        area, pixels = self.bounds.upsample(self.downsample), self.overview
        if pixels is None or max(pixels.shape[:2]) < size:
            step = self.slide.select_downsample(max(area.shape) / size)
            pixels = self.slide.read_region(area.downsample(step), step)
        pixels = create_image_view(RgbImage(pixels), [], size)[0]
        rows, columns = (
            start + compute_pixel_centres(length, count).astype(int)
            for start, length, count in zip(self.bounds[1::-1], self.bounds.shape, pixels.shape[:2], strict=True)
        )
        values = self.grid.sample(rows, columns)
        return pixels, np.zeros(pixels.shape[:2], self.grid.dtype) if values is None else values


def join_panels(overview: np.ndarray, detail: np.ndarray) -> np.ndarray:
    canvas = np.zeros((TILE_SIZE, IMAGE_SIZE, *detail.shape[2:]), detail.dtype)
    canvas[: overview.shape[0], : overview.shape[1]], canvas[:, -TILE_SIZE:] = overview, detail
    return canvas


def group_objects(boxes: np.ndarray) -> Iterator[tuple[range, Region]]:
    """Yield runs of consecutive ids with the area that holds them. Only a single object exceeds MAX_BATCH_PIXELS."""
    first_id, area = 1, None
    for object_id, coordinates in enumerate(boxes, 1):
        box = Region(*coordinates.tolist())
        if area is not None and area.enclose(box).area > MAX_BATCH_PIXELS:
            yield range(first_id, object_id), area
            first_id, area = object_id, None
        area = box if area is None else area.enclose(box)
    if area is not None:
        yield range(first_id, len(boxes) + 1), area
