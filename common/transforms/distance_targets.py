"""The training target that separates touching objects: each pixel's distance to its own object's boundary."""

import numpy as np
from scipy import ndimage

DISTANCE_LEVELS = 200  # A target is uint8: 0 for background, and 1 + round(distance * DISTANCE_LEVELS) in an object.


def encode_distances(instances: np.ndarray, radius: float) -> np.ndarray:
    """Return the target of ids (H, W). A distance is 1 from `radius` pixels, or at a smaller object's centre."""
    target = np.zeros(instances.shape, np.uint8)
    for object_id, bounds in enumerate(ndimage.find_objects(instances), 1):
        if bounds is None:
            continue
        box = tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in bounds)  # The image's edge is no boundary.
        is_inside = instances[box] == object_id
        if is_inside.all():
            distances = np.full(is_inside.shape, radius)
        else:
            distances = ndimage.distance_transform_edt(is_inside) - 0.5
        relative = (distances[is_inside] / min(distances.max(), radius)).clip(max=1)
        target[box][is_inside] = 1 + np.rint(relative * DISTANCE_LEVELS)
    return target
