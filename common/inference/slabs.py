"""Segments a CT volume in slabs of axial slices, in bounded memory."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..io.images import Volume
from ..settings import Settings
from .body_field import Field, get_axial_spacing, locate_fields, resample_field
from .runners.base import Runner, resize_pixels

AIR_HOUNSFIELD = -1024.0
MAX_CACHED_SLICES = 256


def segment_volume(volume: Volume, runner: Runner, settings: Settings) -> np.ndarray:
    """Return the uint8 class indices on the volume's own grid."""
    classes = np.zeros_like(volume.pixels, np.uint8)
    axial = volume.axial(classes)
    if settings.field_of_view is None:
        for start in range(0, len(axial), runner.batch_size):
            stop = min(start + runner.batch_size, len(axial))
            slab, region = pad_to_square(volume.read_axial_slices(start, stop), volume, AIR_HOUNSFIELD)
            axial[start:stop] = runner.compute_classes(slab[..., None])[region]
        return classes
    fields = locate_fields(volume, settings.field_of_view)
    for indices, inputs in iterate_field_batches(volume, fields, settings, runner.batch_size):
        for index, logits in zip(indices, runner.compute_logits(inputs), strict=True):
            in_slice, in_field = fields[index].get_overlap(axial.shape[1:])
            axial[index][in_slice] = upsample_classes(logits, fields[index].height, fields[index].width)[in_field]
    return classes


def pad_to_square(slices: np.ndarray, volume: Volume, value: float) -> tuple[np.ndarray, tuple[slice, slice, slice]]:
    """Pad axial slices to a square in mm, so that resizing keeps the aspect ratio. Also return their region in it."""
    shape, spacing = np.array(slices.shape[1:]), np.array(volume.axial_spacing[1:])
    padding = np.round((shape * spacing).max() / spacing).astype(int) - shape
    before = padding // 2
    region = (slice(None), slice(before[0], before[0] + shape[0]), slice(before[1], before[1] + shape[1]))
    if padding.any():
        slices = np.pad(slices, [(0, 0), *zip(before, padding - before, strict=True)], constant_values=value)
    return slices, region


def iterate_field_batches(
    volume: Volume, fields: list[Field], settings: Settings, batch_size: int
) -> Iterator[tuple[range, np.ndarray]]:
    """Yield slice indices with their (B, size, size, channels) inputs: a channel for each of `slice_offsets`."""
    offsets = np.array(settings.slice_offsets) / get_axial_spacing(volume)[0]

    @lru_cache(MAX_CACHED_SLICES)
    def read_slice(index: int, field: Field) -> np.ndarray:
        assert settings.window is not None
        return resample_field(volume, index, field, settings.window, settings.image_size)

    def interpolate_slice(position: float, field: Field) -> np.ndarray:
        index, fraction = divmod(min(max(position, 0), len(fields) - 1), 1)
        below = read_slice(int(index), field)
        return below + (read_slice(int(index) + 1, field) - below) * fraction if fraction else below

    for start in range(0, len(fields), batch_size):
        indices = range(start, min(start + batch_size, len(fields)))
        inputs = [[interpolate_slice(position, fields[i]) for position in (i + offsets).tolist()] for i in indices]
        yield indices, np.moveaxis(np.array(inputs), 1, 3)


def upsample_classes(logits: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the argmax of (K, h, w) logits after resizing them to (height, width)."""
    margins = logits if len(logits) == 1 else logits[1:] - logits[0]
    classes, best = np.zeros((height, width), np.uint8), np.zeros((height, width), np.float32)
    # A class that trails the background everywhere still does after resizing, and most organs are in few slices.
    for index in np.flatnonzero(margins.max((1, 2)) > 0):
        margin = resize_pixels(margins[index], height, width)
        np.putmask(classes, margin > best, index + 1)
        np.maximum(best, margin, out=best)
    return classes
