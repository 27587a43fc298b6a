"""Handles an image of unknown pixel size: states the assumption, and refuses objects that contradict it."""

import logging
from collections.abc import Callable
from itertools import product

import numpy as np

from ..errors import InputError
from ..io.images import Image, RgbImage
from ..settings import Settings
from .segmentation import Segmentation
from .tiling import compute_tile_starts

logger = logging.getLogger(__name__)

# The ratios are to `Settings.object_diameter`. Only an image with enough small objects is segmented again.
MIN_SUSPECT_COUNT, MAX_SUSPECT_RATIO = 10, 1.25
CROP_TILES = 1.25  # The magnified crop takes 3 x 3 tiles.
MIN_OBJECT_COUNT, MIN_DIAMETER_RATIO = 50, 0.88


class ScaleCheck:
    """Checks the images that one model segments, and logs the assumed pixel size once."""

    def __init__(self) -> None:
        self.has_logged = False

    def log_assumption(self, image: Image, settings: Settings) -> bool:
        """Return whether `image` has no pixel size, so that the weights' is assumed."""
        if settings.pixel_size is None or not isinstance(image, RgbImage) or image.pixel_size is not None:
            return False
        if not self.has_logged:
            logger.warning(
                "Assuming the weights' pixel size, %g µm, for images that record none. To set it, give --pixel-size.",
                settings.pixel_size,
            )
        self.has_logged = True
        return True

    def validate(
        self, image: Image, instances: np.ndarray | None, settings: Settings, segment: Callable[[Image], Segmentation]
    ) -> None:
        """Without `instances`, only log. `segment` is the function that computed them."""
        if self.log_assumption(image, settings) and instances is not None and isinstance(image, RgbImage):
            validate_object_sizes(image, instances, settings, segment)


def validate_object_sizes(
    image: RgbImage, instances: np.ndarray, settings: Settings, segment: Callable[[Image], Segmentation]
) -> None:
    """Refuse an image whose objects, at the assumed pixel size, are smaller than the small training objects.

    The network misses or merges objects that are too small, so `instances` alone understates the mismatch. A crop is
    segmented again at twice the magnification, and the sizes are measured there.
    """
    from ..postprocessing.instances import compute_diameters

    if settings.object_diameter is None or settings.scale is None or settings.pixel_size is None:
        return
    small_diameter, size = (
        settings.object_diameter / settings.scale,
        round(CROP_TILES * settings.image_size / settings.scale),
    )
    diameters = compute_diameters(instances)
    if len(diameters) < MIN_SUSPECT_COUNT or np.median(diameters) > MAX_SUSPECT_RATIO * small_diameter:
        return
    starts = (compute_tile_starts(max(length, size), size) for length in image.shape)
    boxes = [np.s_[top : top + size, left : left + size] for top, left in product(*starts)]
    box = max(boxes, key=lambda box: np.count_nonzero(instances[box]))
    if len(compute_diameters(instances[box])) < MIN_SUSPECT_COUNT:
        return
    magnified = segment(RgbImage(image.pixels[box], 2 * settings.pixel_size)).instances
    assert magnified is not None
    if len(diameters := compute_diameters(magnified)) < MIN_OBJECT_COUNT:
        return
    diameter = np.sqrt(np.average(diameters**2, weights=diameters**2))  # by area, so that fragments count little
    if diameter < (minimum := MIN_DIAMETER_RATIO * small_diameter):
        raise InputError(
            f"it records no pixel size, and its objects contradict the assumed {settings.pixel_size:g} µm: "
            f"they would be {diameter * settings.pixel_size:.1f} µm wide, "
            f"expected at least {minimum * settings.pixel_size:.1f} µm. "
            "Give the µm per pixel with --pixel-size (pixel_size in Python and configs): "
            "about 0.25 at 40x, 0.5 at 20x and 1 at 10x."
        )
