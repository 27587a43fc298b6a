"""Finds the parts of a brightfield slide that are not empty glass or fill."""

import numpy as np
from scipy import ndimage

from ..io.regions import Region

CELL_SIZE = 8  # in overview pixels
MIN_CONTRAST, MAX_CONTRAST = 8, 24  # The threshold follows the noise of the glass between these 8-bit levels.
MIN_TINT = 6
MIN_GLASS_LEVEL = 160
MAX_BLACK_LEVEL = 8
MIN_FILL_SIZE = 64  # in full-resolution pixels; smaller black areas are pigment or ink
JPEG_RINGING = 2  # pixels


def whiten_black_fill(pixels: np.ndarray, downsample: int) -> None:
    """Some scanners and converters fill unscanned areas with black, which a network would take for tissue."""
    size = max(MIN_FILL_SIZE // downsample, 3) | 1
    is_black = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2]) <= MAX_BLACK_LEVEL
    if np.count_nonzero(is_black) >= size:
        pixels[ndimage.maximum_filter(ndimage.minimum_filter(is_black, size), size + 2 * JPEG_RINGING)] = 255


def detect_tissue(overview: np.ndarray) -> np.ndarray:
    """Return for each cell of `overview` whether it, or a neighbour, has texture, a tint, or is darker than glass.

    No threshold is fitted to the tissue, so pale tissue beside dark tissue is kept, and so is a single nucleus.
    """
    rows, columns = (np.arange(0, length, CELL_SIZE) for length in overview.shape[:2])
    darkest, brightest = (
        extreme.reduceat(extreme.reduceat(overview, rows, 0), columns, 1).astype(np.int16)
        for extreme in (np.minimum, np.maximum)
    )
    colours, ranges = (darkest + brightest) // 2, (brightest - darkest).max(axis=2)
    is_bright = darkest.min(axis=2) >= MIN_GLASS_LEVEL
    is_flat = is_bright & (ranges <= MAX_CONTRAST)
    glass = np.median(colours[is_flat], axis=0) if is_flat.any() else np.full(3, 255)
    noise = np.percentile(ranges[is_flat], 25) if is_flat.any() else 0
    # Values above the glass's are clipped, so that the edge of white fill is no texture.
    has_texture = (np.minimum(brightest, glass + noise) - darkest).max(axis=2) > np.clip(
        2 * noise, MIN_CONTRAST, MAX_CONTRAST
    )
    has_tint = np.ptp((glass - colours).clip(min=0), axis=2) > MIN_TINT + noise / 2
    return ndimage.maximum_filter(has_texture | has_tint | ~is_bright, 3)


def list_tissue_blocks(tissue: np.ndarray, origin: Region, cell_size: int, region: Region, size: int) -> list[Region]:
    """Return the tissue's bounding box in each block of `region` that has any, row by row. All is in full resolution.

    Args:
        tissue: the result of `detect_tissue`.
        origin: the area that `tissue` covers.
        cell_size: the size of one of its cells.
        region: the area to divide.
        size: the height and width of a block.
    """
    boxes = []
    for block in region.split(size, size):
        cells = Region.from_slices(block.get_slices(origin)).downsample(cell_size)
        for index in ndimage.find_objects(tissue[cells.get_slices()].view(np.uint8)):
            box = Region.from_slices(index).shift(cells).upsample(cell_size)
            boxes.append(box.shift(origin).intersect(block))
    return boxes
