"""2D views of an image and its masks, resized for display with the physical aspect ratio."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import PIL.Image

from ..io.images import RAS_TO_AXIAL, RgbImage, Volume, compute_axis_order

View = tuple[np.ndarray, list[np.ndarray]]  # uint8 RGB (H, W, 3), and each mask as (H, W)
LEFT, POSTERIOR, SUPERIOR = range(3)
# The horizontal, vertical and normal axis of each plane.
PLANES = {
    "axial": (LEFT, POSTERIOR, SUPERIOR),
    "coronal": (LEFT, SUPERIOR, POSTERIOR),
    "sagittal": (POSTERIOR, SUPERIOR, LEFT),
}
WINDOW = (-160, 240)  # the standard abdominal window, in HU


def fit_size(width: float, height: float, max_size: int) -> tuple[int, int]:
    return max(round(max_size * width / max(width, height)), 1), max(round(max_size * height / max(width, height)), 1)


def compute_pixel_centres(length: float, count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) * length / count


def create_image_view(image: RgbImage, masks: Sequence[np.ndarray], max_size: int) -> View:
    def resize_nearest(array: np.ndarray, width: int, height: int) -> np.ndarray:
        rows, columns = (
            compute_pixel_centres(*pair).astype(int) for pair in zip(image.shape, (height, width), strict=True)
        )
        return array[rows].take(columns, axis=1)

    size, pixels = fit_size(image.shape[1], image.shape[0], max_size), image.pixels
    if max(image.shape) > 2 * max_size:  # Four samples per pixel limit aliasing without reading the whole image.
        pixels = resize_nearest(pixels, 2 * size[0], 2 * size[1])
    pixels = np.asarray(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BILINEAR))
    return pixels, [resize_nearest(mask, *size) for mask in masks]


def compute_view_axes(volume: Volume) -> np.ndarray:
    """The 3x3 map from voxel indices to distances along LEFT, POSTERIOR and SUPERIOR.

    The three are orthogonal, and rotate with an oblique volume so that an axial view is one of its own slices.
    """
    steps = (RAS_TO_AXIAL @ volume.affine)[[1, 2, 0], :3]
    directions = np.linalg.qr(steps[:, compute_axis_order(steps)])[0]
    return (directions * np.copysign(1, directions.diagonal())).T @ steps


def select_planes(volume: Volume, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the positions along LEFT, POSTERIOR and SUPERIOR with the most label area, or else the centre."""
    axes, shape = compute_view_axes(volume), np.array(volume.shape)
    for steps in (np.maximum(shape // 96, 1), np.ones(3, int)):  # The coarse grid can miss a small lesion.
        samples = [mask[:: steps[0], :: steps[1], :: steps[2]] for mask in masks]
        foreground = [(sample, np.nonzero(sample)) for sample in samples if sample.any()]
        if foreground:
            break
    else:
        return axes @ (shape // 2)
    ids = np.concatenate([sample[indices] for sample, indices in foreground])
    positions = (axes * steps) @ np.concatenate([indices for _, indices in foreground], axis=1)
    plane_positions = []
    for coordinates, thickness in zip(positions, np.abs(axes * steps).max(axis=1), strict=True):
        planes = np.rint((coordinates - coordinates.min()) / thickness).astype(np.intp)
        areas = np.bincount(planes * 256 + ids, minlength=(planes.max() + 1) * 256).reshape(-1, 256)
        plane_positions.append(coordinates[np.argmax(planes == np.sqrt(areas).sum(axis=1).argmax())])
    return np.array(plane_positions)


def create_volume_view(
    volume: Volume, masks: Sequence[np.ndarray], plane: str, plane_positions: np.ndarray, max_size: int
) -> View:
    """Sample a plane in radiological convention: right or anterior at the left, anterior or superior on top."""
    axes, (horizontal, vertical, normal) = compute_view_axes(volume), PLANES[plane]
    corners = axes @ np.transpose(list(product(*[(-0.5, length - 0.5) for length in volume.shape])))
    start, extent = corners.min(axis=1), np.ptp(corners, axis=1)
    width, height = fit_size(extent[horizontal], extent[vertical], max_size)
    x = start[horizontal] + compute_pixel_centres(extent[horizontal], width)
    y = start[vertical] + compute_pixel_centres(extent[vertical], height)[:: -1 if vertical == SUPERIOR else 1, None]
    voxel_coordinates = [
        row[horizontal] * x + (row[vertical] * y + row[normal] * plane_positions[normal]) for row in np.linalg.inv(axes)
    ]
    voxel = tuple(
        np.rint(index).astype(np.intp).clip(0, n - 1) for index, n in zip(voxel_coordinates, volume.shape, strict=True)
    )
    inside = np.all(
        [np.abs(index - nearest) < 0.501 for index, nearest in zip(voxel_coordinates, voxel, strict=True)], axis=0
    )
    grey = np.interp(volume.rescale(lambda array: array[voxel]), WINDOW, (0, 255)).astype(np.uint8) * inside
    return np.dstack([grey] * 3), [mask[voxel] * inside for mask in masks]
