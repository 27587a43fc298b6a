"""Object-level metrics of two arrays of instance ids: AJI, PQ, F1 and object Dice."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from .aggregation import compute_defined_mean


class OverlapTable(NamedTuple):
    """Every object's area, and a sparse table with an entry for each pair that overlaps. Objects are in id order."""

    reference_areas: np.ndarray
    predicted_areas: np.ndarray
    reference_indices: np.ndarray
    predicted_indices: np.ndarray
    intersections: np.ndarray


@dataclass(frozen=True)
class ObjectSums:
    """The terms of the metrics for one image. Their sums over images pool the objects of a dataset."""

    reference_count: int = 0
    predicted_count: int = 0
    reference_area: int = 0
    predicted_area: int = 0
    aji_intersection: int = 0
    aji_union: int = 0
    match_count: int = 0  # pairs with IoU above 0.5
    match_iou: float = 0.0
    detection_count: int = 0  # GlaS's true positives
    reference_weighted_dice: float = 0.0  # each object's area times its Dice with the object that overlaps it most
    predicted_weighted_dice: float = 0.0


def index_objects(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted non-zero ids and their areas."""
    return np.unique(ids[ids != 0], return_counts=True)


def build_overlap_table(reference: np.ndarray, prediction: np.ndarray) -> OverlapTable:
    """In both arrays 0 is background, and every other value is one object, connected or not."""
    if reference.shape != prediction.shape:
        raise ValueError(f"prediction: expected the reference's shape {reference.shape}, found {prediction.shape}")
    (reference_ids, reference_areas), (predicted_ids, predicted_areas) = map(index_objects, (reference, prediction))
    overlap = (reference != 0) & (prediction != 0)
    rows, columns = reference_ids.searchsorted(reference[overlap]), predicted_ids.searchsorted(prediction[overlap])
    column_count = max(len(predicted_ids), 1)
    pairs, intersections = np.unique(rows * column_count + columns, return_counts=True)
    return OverlapTable(reference_areas, predicted_areas, pairs // column_count, pairs % column_count, intersections)


def select_best_pairs(object_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each object's pair with the highest value. The partner with the lowest id wins a tie."""
    order = np.lexsort((-values, object_indices))
    return order[np.unique(object_indices[order], return_index=True)[1]]


def compute_object_sums(reference: np.ndarray, prediction: np.ndarray) -> ObjectSums:
    """Return the terms of all four metrics for one image's arrays of instance ids."""
    reference_areas, predicted_areas, rows, columns, intersections = build_overlap_table(reference, prediction)
    area_sums = reference_areas[rows] + predicted_areas[columns]
    unions = area_sums - intersections
    iou, dice = intersections / unions, 2 * intersections / area_sums
    aji_pairs = select_best_pairs(rows, iou)
    unpaired_area = np.delete(reference_areas, rows).sum() + np.delete(predicted_areas, columns[aji_pairs]).sum()
    matches = 2 * intersections > unions
    by_reference, by_prediction = (select_best_pairs(indices, intersections) for indices in (rows, columns))
    detections = by_prediction[2 * intersections[by_prediction] >= reference_areas[rows[by_prediction]]]
    return ObjectSums(
        reference_count=len(reference_areas),
        predicted_count=len(predicted_areas),
        reference_area=int(reference_areas.sum()),
        predicted_area=int(predicted_areas.sum()),
        aji_intersection=int(intersections[aji_pairs].sum()),
        aji_union=int(unions[aji_pairs].sum() + unpaired_area),
        match_count=int(matches.sum()),
        match_iou=float(iou[matches].sum()),
        detection_count=len(np.unique(rows[detections])),
        reference_weighted_dice=float(reference_areas[rows[by_reference]] @ dice[by_reference]),
        predicted_weighted_dice=float(predicted_areas[columns[by_prediction]] @ dice[by_prediction]),
    )


def compute_aji(sums: ObjectSums) -> float:
    """Return MoNuSeg's aggregated Jaccard index. Like the other metrics, it is NaN if there are no objects.

    Each reference object is paired with the predicted object of highest IoU, which may be used more than once. The
    pairs' intersections are divided by their unions plus the areas of all unpaired objects.
    """
    return sums.aji_intersection / (sums.aji_union or math.nan)


def compute_panoptic_quality(sums: ObjectSums) -> float:
    """Return the summed IoU of the pairs with IoU above 0.5, divided by TP + FP / 2 + FN / 2."""
    return 2 * sums.match_iou / (sums.reference_count + sums.predicted_count or math.nan)


def compute_detection_f1(sums: ObjectSums) -> float:
    """Return GlaS's F1: a true positive covers at least 50% of the reference object that it overlaps most.

    A reference object that is split into exact halves counts as one true positive and one false positive.
    """
    return 2 * sums.detection_count / (sums.reference_count + sums.predicted_count or math.nan)


def compute_object_dice(sums: ObjectSums) -> float:
    """Return GlaS's object Dice: the mean of the area-weighted Dice of the reference and of the predicted objects."""
    if not (sums.reference_area and sums.predicted_area):
        return 0.0 if sums.reference_area or sums.predicted_area else math.nan
    return (sums.reference_weighted_dice / sums.reference_area + sums.predicted_weighted_dice / sums.predicted_area) / 2


def summarize_object_scores(image_sums: Iterable[ObjectSums]) -> dict[str, float | None]:
    """Return a dataset's four metrics, or None for each if it has no objects.

    AJI and PQ are means over the images that have objects. F1 and object Dice pool all objects, as GlaS does.
    """
    images = list(image_sums)
    pooled = ObjectSums(*map(sum, zip(*map(astuple, images), strict=True)))
    return {
        "aji": compute_defined_mean(map(compute_aji, images)),
        "pq": compute_defined_mean(map(compute_panoptic_quality, images)),
        "f1": compute_defined_mean([compute_detection_f1(pooled)]),
        "object_dice": compute_defined_mean([compute_object_dice(pooled)]),
    }
