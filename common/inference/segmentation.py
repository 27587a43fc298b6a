"""The one path from an image to its mask: slabs of a CT, tiles of a large image, or a whole image."""

from typing import NamedTuple

import numpy as np

from ..io.images import Image, Volume
from ..settings import Settings
from .body_field import get_axial_spacing
from .runners.base import Runner, map_values
from .slabs import segment_volume
from .tiling import segment_tiles


class Segmentation(NamedTuple):
    """An image's results, on its own grid."""

    mask: np.ndarray  # uint8 label ids
    instances: np.ndarray | None = None  # int32 object ids from 1 without gaps, if the weights separate objects


def segment_image(image: Image, runner: Runner, settings: Settings) -> np.ndarray:
    """Return the uint8 mask of label ids, on the image's own grid."""
    return compute_segmentation(image, runner, settings).mask


def compute_segmentation(image: Image, runner: Runner, settings: Settings) -> Segmentation:
    """An image without a `pixel_size` is assumed to have that of the weights."""
    instances = None
    if isinstance(image, Volume):
        classes = segment_volume(image, runner, settings)
        if settings.component_rules:
            from ..postprocessing.components import remove_implausible_components

            remove_implausible_components(image.axial(classes), get_axial_spacing(image), settings)
    elif settings.has_objects:
        from .objects import compute_object_maps, decode_object_maps

        instances = decode_object_maps(compute_object_maps(image, runner, settings), image.shape, settings)
        classes = (instances != 0).view(np.uint8)
    elif (scale := settings.compute_scale(image.pixel_size)) is not None:
        tile = max(round(settings.image_size / scale), 2)
        classes = segment_tiles(image.pixels, runner, tile, settings.out_channels)
    else:
        classes = runner.compute_classes(image.pixels[None])[0]
    return Segmentation(map_values(classes, np.array(settings.ids, np.uint8)), instances)
