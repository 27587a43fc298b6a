"""Measures `Settings.object_diameter` on the training masks."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..data.cases import Case, read_case
from ..errors import InputError
from ..io.images import RgbImage
from ..io.instances import read_instances
from ..postprocessing.instances import compute_diameters
from ..settings import Settings

MAX_MEASURED_CASES = 100
SMALL_IMAGE_PERCENTILE = 10
MAX_FRACTION_OF_MEDIAN = 0.8  # A small or uniform dataset understates how much object sizes vary.


def measure_object_diameter(cases: Sequence[Case], settings: Settings) -> float | None:
    """Return a low percentile of the images' median object diameters in network pixels, or None without objects."""
    medians = []
    for case in cases[:: max(math.ceil(len(cases) / MAX_MEASURED_CASES), 1)]:
        with suppress(InputError):  # The dataset's check lists every unreadable case.
            image, mask = read_case(case, settings.kind, settings.labels)
            assert isinstance(image, RgbImage)
            diameters = compute_diameters(read_instances(case["label"], image, settings.labels, mask))
            if len(diameters):
                sample_area = math.prod(settings.compute_sample_shape(image.shape, image.pixel_size))
                medians.append(np.median(diameters) * math.sqrt(sample_area / mask.size))
    if not medians:
        return None
    diameter = min(np.percentile(medians, SMALL_IMAGE_PERCENTILE), MAX_FRACTION_OF_MEDIAN * np.median(medians))
    return max(round(float(diameter), 1), 0.1)
