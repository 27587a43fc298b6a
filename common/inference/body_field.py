"""The square of fixed size in mm around the body that a CT network sees, in training and in prediction."""

from dataclasses import dataclass

import numpy as np

from ..io.images import Volume
from .runners.base import resize_pixels

BODY_THRESHOLD = -120  # Hounsfield units: below most fat, and above the floor of a copy that is clipped to a window
SEARCH_STEP = 4  # mm between the samples that locate the body
GROWTH_STEP = 0.05  # the fraction by which a field grows, so that most neighbouring slices share their field
ASSUMED_SLICE_WIDTH, ASSUMED_SLICE_SPACING = 400, 3  # mm, for a file without spacing


@dataclass(frozen=True)
class Field:
    """A rectangle of an axial slice, in pixels. It may extend beyond the slice."""

    top: int
    left: int
    height: int
    width: int

    def get_overlap(self, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Return the region that the field shares with a slice of `shape`, as indices of the slice and of the field."""
        axes = list(zip((self.top, self.left), (self.height, self.width), shape, strict=True))
        in_slice = tuple(slice(max(start, 0), min(start + size, length)) for start, size, length in axes)
        in_field = tuple(slice(max(-start, 0), min(size, length - start)) for start, size, length in axes)
        return in_slice, in_field

    def crop(self, pixels: np.ndarray, fill_value: float) -> np.ndarray:
        in_slice, in_field = self.get_overlap(pixels.shape)
        cropped = np.full((self.height, self.width), fill_value, pixels.dtype)
        cropped[in_field] = pixels[in_slice]
        return cropped


def get_axial_spacing(volume: Volume) -> np.ndarray:
    """Return the mm along each axis of `volume.axial`, or those of a typical scan if the file has no spacing."""
    if volume.spacing is not None:
        return np.array(volume.axial_spacing)
    return np.array([ASSUMED_SLICE_SPACING, *[ASSUMED_SLICE_WIDTH / max(volume.axial(volume.pixels).shape[1:])] * 2])


def locate_fields(volume: Volume, field_of_view: float) -> list[Field]:
    """Return each axial slice's field. All share the body's centre, and one is enlarged where the body exceeds it."""
    spacing = get_axial_spacing(volume)[1:]
    steps = np.maximum(SEARCH_STEP // spacing, 1).astype(int)
    body = volume.rescale(lambda array: volume.axial(array)[:, :: steps[0], :: steps[1]]) > BODY_THRESHOLD
    # A 3x3 erosion removes the table, cables and noise.
    body = body[:, :-2] & body[:, 1:-1] & body[:, 2:]
    body = body[:, :, :-2] & body[:, :, 1:-1] & body[:, :, 2:]
    centre, widths = np.array(volume.axial(volume.pixels).shape[1:]) / 2, np.zeros(len(body))
    if body.any():
        for axis, profiles in enumerate((body.sum(2), body.sum(1))):
            positions = (np.arange(profiles.shape[1]) + 1) * steps[axis] + 0.5
            centre[axis] = np.average(positions, weights=profiles.sum(0))
            radii = (np.abs(positions - centre[axis]) + 1.5 * steps[axis]) * spacing[axis]
            widths = np.maximum(widths, 2 * ((profiles > 0) * radii).max(1))
    widths = field_of_view * (1 + GROWTH_STEP * np.ceil((widths / field_of_view - 1).clip(0) / GROWTH_STEP))
    sizes = np.maximum(np.round(widths[:, None] / spacing), 1)
    return [Field(*row) for row in np.hstack([np.round(centre - sizes / 2), sizes]).astype(int).tolist()]


def resample_field(volume: Volume, index: int, field: Field, window: tuple[float, float], size: int) -> np.ndarray:
    """Return the field of axial slice `index` as (size, size) Hounsfield units, clipped to `window`."""
    [pixels] = volume.read_axial_slices(index, index + 1)
    return resize_pixels(field.crop(pixels.clip(*window, out=pixels), window[0]), size, size)
