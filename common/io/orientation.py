"""EXIF orientation: converts arrays between the displayed grid and the stored grid of an image file.

edgeseg works on the displayed grid. ITK, and so 3D Slicer and MONAI Label's clients, use the stored grid.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .images import RgbImage
from .paths import is_dicom, is_tiff
from .validation import wrap_read_errors

ORIENTATION_TAG = 274
# For each orientation: the stored axes to flip. Orientations 5 to 8 then swap the axes.
FLIPPED_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
# ITK applies the flips of a TIFF's orientation, as libtiff defines them, but never swaps the axes. This remains.
TIFF_REMAINING_ORIENTATION = {5: 5, 6: 7, 7: 5, 8: 7}


@dataclass(frozen=True, eq=False)
class OrientedImage(RgbImage):
    """An image from a file. `orientation` is the EXIF value that takes ITK's grid of that file to `pixels`."""

    orientation: int = 1


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a stored (rows, columns, ...) array as it is displayed. An invalid `orientation` is taken as 1."""
    flipped = np.flip(array, FLIPPED_AXES.get(orientation, ()))
    return flipped.swapaxes(0, 1) if orientation in range(5, 9) else flipped


def read_orientation(image_path: str | Path) -> int:
    """Return the EXIF orientation that takes ITK's grid of the image file to the displayed grid."""
    path = Path(image_path)
    with wrap_read_errors(path):
        if is_dicom(path):
            return 1
        if is_tiff(path):
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                return TIFF_REMAINING_ORIENTATION.get(tiff.pages.first.tags.valueof(ORIENTATION_TAG), 1)
        from PIL import Image

        with Image.open(path) as image:
            return image.getexif().get(ORIENTATION_TAG, 1)


def to_stored_grid(mask: np.ndarray, image_path: str | Path) -> np.ndarray:
    """Return a displayed (H, W) mask as contiguous (rows, columns) of the image file as ITK reads it."""
    orientation = read_orientation(image_path)
    return apply_orientation(mask, {6: 8, 8: 6}.get(orientation, orientation)).copy()


def from_stored_grid(mask: np.ndarray, image_path: str | Path) -> np.ndarray:
    """Return a (rows, columns) mask of the image file as ITK reads it as contiguous, displayed (H, W)."""
    return apply_orientation(mask, read_orientation(image_path)).copy()
