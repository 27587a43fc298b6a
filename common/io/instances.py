"""Reads the object ids of a mask: from an id image, from outlines, or as the components of a binary mask."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from ..labels import Labels
from .images import Image
from .masks import read_object_values
from .validation import wrap_read_errors

MAX_COMPONENTS_PER_ID = 1.5  # on average. Overlapping outlines fragment a few objects, but not half of them.


def read_instances(path: str | Path, image: Image, labels: Labels, mask: np.ndarray) -> np.ndarray:
    """Return int32 ids (H, W) that are non-zero exactly where `mask`, which `read_mask` read from `path`, is labelled.

    Where the file has one value, or reuses its values as colours, each 8-connected component of a value is an object.
    """
    is_labelled = mask == max(labels.values())
    with wrap_read_errors(Path(path)):
        values, are_ids = read_object_values(Path(path), image, labels)
    ids = number_values(is_labelled if values is None else values, is_labelled)
    if are_ids:
        return ids
    components, component_count = np.zeros_like(ids), 0
    for object_id, box in enumerate(ndimage.find_objects(ids), 1):
        parts, part_count = ndimage.label(ids[box] == object_id, np.ones((3, 3)))
        components[box] += (parts + component_count) * (parts != 0)
        component_count += part_count
    return components if component_count > MAX_COMPONENTS_PER_ID * ids.max() else ids


def read_predicted_instances(path: Path, image: Image, labels: Labels) -> np.ndarray:
    """Return int32 ids (H, W) from an id image in which every non-zero value is one object, connected or not."""
    with wrap_read_errors(path):
        values = read_object_values(path, image, labels, allow_soft_edges=False)[0]
    assert values is not None
    return number_values(values, values != 0)


def number_values(values: np.ndarray, is_labelled: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of each labelled pixel's value among the distinct ones."""
    ids = np.zeros(values.shape, np.int32)
    ids[is_labelled] = np.unique(values[is_labelled], return_inverse=True)[1] + 1
    return ids
