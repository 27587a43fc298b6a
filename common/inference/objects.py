"""Segments an image into objects. The tiles and the watershed are on the network's grid, as in training."""

import numpy as np

from ..io.images import RgbImage
from ..postprocessing.instances import (
    ZERO_LOGIT,
    compute_min_area,
    expand_objects,
    quantize_logits,
    renumber_objects,
    separate_objects,
)
from ..settings import Settings
from .runners.base import Runner, resize_pixels
from .tiling import blend_tiles


def compute_object_maps(image: RgbImage, runner: Runner, settings: Settings) -> np.ndarray:
    """Return the quantized foreground and distance logits on the network's grid, as uint8 (2, h, w)."""
    height, width = settings.compute_sample_shape(image.shape, image.pixel_size)
    maps = np.empty((2, height, width), np.uint8)
    for rows, logits in blend_tiles(resize_pixels(image.pixels, height, width), runner, settings.image_size, 2):
        maps[:, rows] = quantize_logits(logits)
    return maps


def decode_object_maps(maps: np.ndarray, shape: tuple[int, ...], settings: Settings) -> np.ndarray:
    """Return int32 ids from 1 without gaps, on the image's grid of `shape`."""
    foreground = maps[0] >= ZERO_LOGIT
    ids = separate_objects(foreground, maps[1], compute_min_area(settings))
    # The outline comes from the resized logits, with filled holes and discarded objects inverted. Only ids are nearest.
    logits = np.where(foreground == (ids != 0), maps[0], np.uint8(255) * ~foreground)
    rows, columns = (
        ((np.arange(length) + 0.5) * sample_length / length).astype(int)
        for length, sample_length in zip(shape, ids.shape, strict=True)
    )
    ids = expand_objects(ids).take(rows, axis=0).take(columns, axis=1)
    ids *= resize_pixels(logits, *shape) >= ZERO_LOGIT
    return renumber_objects(ids)
