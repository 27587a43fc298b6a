"""Overlap scores from masks of label ids. One-hot tensors, which MONAI's metrics take, cost gigabytes for a CT."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..labels import Labels, get_ignore_id
from .aggregation import compute_case_score, compute_defined_mean

# The mean Dice where every case is empty in both masks. No pixel is wrong, so it must rank above a false positive's 0.
ALL_EMPTY_DICE = 1.0


def count_overlap(
    reference: np.ndarray, prediction: np.ndarray, ids: Sequence[int], ignore_id: int | None = None
) -> np.ndarray:
    """Return each id's pixel count in both masks, in `reference` and in `prediction`, with shape (3, len(ids)).

    Pixels where `reference` is `ignore_id` are not counted.
    """
    foreground = np.logical_or(reference, prediction)
    reference, prediction = reference[foreground].astype(np.uint8), prediction[foreground].astype(np.uint8)
    if ignore_id is not None:
        prediction = prediction * (reference != ignore_id)
    groups = reference[reference == prediction], reference, prediction
    return np.array([np.bincount(pixels, minlength=256)[list(ids)] for pixels in groups])


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator, denominator, np.nan)


def compute_dice(counts: np.ndarray) -> np.ndarray:
    """Return each label's Dice from `count_overlap`'s counts. It is NaN for a label that is in neither mask."""
    intersection, reference, prediction = counts
    return divide_or_nan(2 * intersection, reference + prediction)


def compute_iou(counts: np.ndarray) -> np.ndarray:
    intersection, reference, prediction = counts
    return divide_or_nan(intersection, reference + prediction - intersection)


def compute_precision(counts: np.ndarray) -> np.ndarray:
    """NaN for a label that is not predicted."""
    intersection, _, prediction = counts
    return divide_or_nan(intersection, prediction)


def compute_recall(counts: np.ndarray) -> np.ndarray:
    """NaN for a label that is not in the reference."""
    intersection, reference, _ = counts
    return divide_or_nan(intersection, reference)


def compute_size_error(counts: np.ndarray) -> np.ndarray:
    """Return (predicted size - reference size) / reference size. It is NaN for a label that is not in the reference."""
    _, reference, prediction = counts
    return divide_or_nan(prediction - reference, reference)


def compute_case_dice(reference: np.ndarray, prediction: np.ndarray, labels: Labels) -> float:
    """Return the mean Dice over `labels`, without ignored pixels. It is NaN if both masks are empty."""
    counts = count_overlap(reference, prediction, list(labels.values()), get_ignore_id(labels))
    return compute_case_score(compute_dice(counts))


def compute_mean_dice(
    mask_pairs: Iterable[tuple[np.ndarray, np.ndarray]], labels: Labels, all_empty_value: float = ALL_EMPTY_DICE
) -> float:
    """Return the mean Dice over (reference, prediction) pairs, as `evaluate` reports it.

    A case that is empty in both masks is excluded. If every case is, the result is `all_empty_value`.
    """
    mean = compute_defined_mean(compute_case_dice(*pair, labels) for pair in mask_pairs)
    return all_empty_value if mean is None else mean
