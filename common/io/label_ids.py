"""Maps the values in a mask file to a model's label ids."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..labels import Labels, format_labels

IGNORE_ADVICE = (
    "If 255 marks ignored pixels, declare it in dataset.json, as in "
    '"labels": {"background": 0, "lesion": 1, "ignore": 255}.'
)


class BinaryMask(NamedTuple):
    """Two disjoint bool arrays. `ignored` is None if no ignore id is declared."""

    foreground: np.ndarray
    ignored: np.ndarray | None = None


def split_binary_mask(values: np.ndarray, ignored_ids: Collection[int]) -> BinaryMask:
    """Take every value other than 0 and `ignored_ids` as foreground, so that instance ids are one label."""
    values = round_to_integers(values)
    foreground = values != 0
    if 255 not in ignored_ids and values.max() == 255 and 1 not in ignored_ids:
        one_count = np.count_nonzero(values == 1)
        if one_count and one_count + np.count_nonzero(values == 255) == np.count_nonzero(foreground):
            raise InputError(
                f"the mask holds both 1 and 255, expected one foreground value. {IGNORE_ADVICE} "
                "Otherwise save the foreground with one value."
            )
    if not ignored_ids:
        return BinaryMask(foreground)
    ignored = np.isin(values, list(ignored_ids))
    return BinaryMask(foreground & ~ignored, ignored)


def is_0_255_mask(values: np.ndarray) -> bool:
    """Return whether 255 is the only value other than 0, up to the error of a NIfTI scale factor."""
    return bool(values.max() > 254.5) and not any(((plane > 0.5) & (plane < 254.5)).any() for plane in values.T)


def remap_ids(values: np.ndarray, ids: Mapping[int, int], labels: Labels) -> np.ndarray:
    """Map a file's values through `ids` to uint8, in place if they are uint8. A value not in `ids` is refused."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return remap_ids(values.T, ids, labels).T
    mask = values if values.dtype == np.uint8 and values.flags.writeable else np.zeros(values.shape, np.uint8)
    table = np.array([ids.get(value, -1) for value in range(-1, max(ids) + 2)], np.int16)  # -1 at both ends.
    unknown: set[float] = set()
    step = max(1, 2**18 * len(values) // values.size)
    for start in range(0, len(values), step):
        slab = values[start : start + step]
        is_nonzero = slab != 0  # Most of a mask is background, which needs no lookup.
        file_ids = round_to_integers(slab[is_nonzero])
        mapped = table.take(file_ids.astype(np.intp) + 1, mode="clip")
        unknown.update(np.unique(file_ids[mapped < 0])[:9].tolist())
        mask[start : start + step][is_nonzero] = mapped
    if unknown:
        raise InputError(
            f"it holds the label id {', '.join(f'{value:g}' for value in sorted(unknown)[:8])}"
            f"{' and more' if len(unknown) > 8 else ''}, out of range for the labels {format_labels(labels)}. "
            "Name every id with --labels or in dataset.json, or correct the mask."
            + (f" {IGNORE_ADVICE}" if 255 in unknown else "")
        )
    return mask


def round_to_integers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    if not np.isfinite(values).all():
        raise InputError("the mask holds NaN or infinite values. Replace them with 0.")
    rounded = np.rint(values)
    if np.abs(values - rounded).max(initial=0) > 0.05:  # A NIfTI scale factor adds a rounding error to the ids.
        raise InputError(
            "the mask holds fractions, expected integer ids. If it was resampled, use nearest-neighbour interpolation."
        )
    return rounded
