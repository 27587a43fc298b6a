"""Checks that masks with Synapse's organs follow its ids and orientation, from the organs' positions and sizes."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from itertools import permutations

import numpy as np

from ..io.images import Volume
from ..labels import SYNAPSE_LABELS, Labels, normalize_label_name

# Medians over the Synapse volumes: the centroid relative to the aorta's (left + 1j * posterior) and its standard
# deviation in mm, and the largest axial cross-section in mm^2.
ORGAN_STATISTICS = {
    "aorta": (0j, 12, 550),
    "gallbladder": (-80 - 61j, 20, 870),
    "left_kidney": (63 + 25j, 14, 2230),
    "right_kidney": (-81 + 18j, 15, 2280),
    "liver": (-76 - 32j, 18, 19250),
    "pancreas": (5 - 30j, 16, 2090),
    "spleen": (93 + 28j, 16, 4180),
    "stomach": (34 - 47j, 22, 6210),
}
POSITIONS, DEVIATIONS, AREAS = map(np.array, zip(*ORGAN_STATISTICS.values(), strict=True))
# Standard deviations of the log of an area. A partial volume makes organs much smaller, but never larger.
LOG_AREA_DEVIATION_ABOVE, LOG_AREA_DEVIATION_BELOW = 0.6, 1.5
MIN_ORGAN_COUNT = 5  # Fewer centroids fit many assignments.
# By how many squared deviations another assignment must fit better than the declared one, with all organs or fewer.
COMPLETE_COST_MARGIN, PARTIAL_COST_MARGIN = 5, 12
MAX_ROTATION_DEGREES = 60
MIN_SPLIT_MISMATCH_COUNT = 3  # Fewer may be patients with situs inversus.
PLAUSIBLE = "plausible"


def get_organ_ids(labels: Labels) -> dict[str, int]:
    """Return the id of each Synapse organ among `labels`."""
    ids = {normalize_label_name(name): value for name, value in labels.items()}
    return {organ: ids[key] for organ in SYNAPSE_LABELS if (key := normalize_label_name(organ)) in ids}


def assess_anatomy(volume: Volume, mask: np.ndarray, labels: Labels) -> str | None:
    """Return PLAUSIBLE, a description of the mismatch, or None if `mask` holds too few organs to decide."""
    organ_ids = get_organ_ids(labels)
    if len(organ_ids) < MIN_ORGAN_COUNT:
        return None
    _, left_spacing, posterior_spacing = volume.axial_spacing
    sums, max_counts = np.zeros((3, 256)), np.zeros(256)
    for plane in volume.axial(mask):
        rows, columns = np.nonzero(plane)
        ids = plane[rows, columns]
        moments = np.array([np.bincount(ids, weights, 256) for weights in (None, rows, columns)], np.float64)
        sums += moments
        np.maximum(max_counts, moments[0], out=max_counts)
    present = {organ: value for organ, value in organ_ids.items() if max_counts[value]}
    ids = list(present.values())
    centroids = (sums[1, ids] * left_spacing + 1j * sums[2, ids] * posterior_spacing) / sums[0, ids]
    areas = max_counts[ids] * left_spacing * posterior_spacing
    return assess_organs(list(present), centroids, areas, may_be_rotated=volume.unit is not None)


def assess_organs(organs: list[str], centroids: np.ndarray, areas: np.ndarray, may_be_rotated: bool) -> str | None:
    """Fit the mean anatomy to `centroids` under every assignment of names, mirrored and not, and compare the fits.

    The fit may shift, scale and rotate within the axial plane, so it accepts children and prone or sideways patients.
    """
    if len(organs) < MIN_ORGAN_COUNT or np.std(centroids) < 1e-6:
        return None
    names = list(ORGAN_STATISTICS)
    declared = np.array([[names.index(organ) for organ in organs]])
    (declared_cost,), (declared_factor,) = _fit_assignments(declared, centroids, areas)
    margin = COMPLETE_COST_MARGIN if len(organs) == len(names) else PARTIAL_COST_MARGIN
    if declared_cost > margin:
        assignments = _list_assignments(len(organs))
        costs = np.array([_fit_assignments(assignments, points, areas)[0] for points in (centroids, centroids.conj())])
        if declared_cost - costs.min() > margin:
            if _fit_assignments(declared, centroids.conj(), areas)[0][0] - costs.min() < margin:
                return "the slices are mirrored or transposed, so left and right are swapped"
            is_mirrored, index = np.unravel_index(costs.argmin(), costs.shape)
            pairs = [(organ, names[found]) for organ, found in zip(organs, assignments[index], strict=True)]
            swaps = ", ".join(f"{organ} looks like {found}" for organ, found in pairs if organ != found)
            return f"the ids are in another order ({swaps})" + ", and the slices are transposed" * int(is_mirrored)
    if not may_be_rotated and abs(np.angle(declared_factor, deg=True)) > MAX_ROTATION_DEGREES:
        return "the slices are rotated, and the files hold no orientation"
    return PLAUSIBLE


@cache
def _list_assignments(organ_count: int) -> np.ndarray:
    return np.array(list(permutations(range(len(ORGAN_STATISTICS)), organ_count)), np.uint8)


def _fit_assignments(
    assignments: np.ndarray, centroids: np.ndarray, areas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each assignment's cost, and the complex factor that rotates and scales `centroids` to fit it."""
    expected = POSITIONS[assignments] - POSITIONS[assignments].mean(axis=1, keepdims=True)
    found = centroids - centroids.mean()
    scales = np.linalg.norm(expected, axis=1) / np.linalg.norm(found)
    factors = scales * np.exp(1j * np.angle(expected @ found.conj()))
    position_errors = np.abs(factors[:, None] * found - expected) / DEVIATIONS[assignments]
    log_ratios = np.log(areas * scales[:, None] ** 2 / AREAS[assignments])
    area_errors = log_ratios / np.where(log_ratios > 0, LOG_AREA_DEVIATION_ABOVE, LOG_AREA_DEVIATION_BELOW)
    return (position_errors**2 + area_errors**2).sum(axis=1), factors


def summarize_anatomy(assessments: Mapping[str, Mapping[str, str | None]]) -> tuple[list[str], list[str]]:
    """Return (notes, problems) from each split's assessments by case name. A mismatch in most cases is a problem."""
    everything = {name: result for results in assessments.values() for name, result in results.items()}
    groups: list[tuple[str, Mapping[str, str | None], int]] = [("", everything, 1)]
    groups += [(f"{split} ", results, MIN_SPLIT_MISMATCH_COUNT) for split, results in assessments.items()]
    for prefix, results, min_count in groups:
        decided = {name: result for name, result in results.items() if result is not None}
        mismatches = {name: result for name, result in decided.items() if result != PLAUSIBLE}
        if len(mismatches) >= min_count and 2 * len(mismatches) > len(decided):
            [(cause, _)] = Counter(mismatches.values()).most_common(1)
            example = next(name for name, result in mismatches.items() if result == cause)
            return [], [
                f"The ids or the orientation are not Synapse's: in {len(mismatches)} of {len(decided)} {prefix}cases "
                f"the organs' positions and sizes contradict their names. In {example}, {cause}. Name the ids in "
                "dataset.json, and store slices with axis 0 to the patient's left and axis 1 to the back, or with a "
                "correct affine."
            ]
    mismatches = {name: result for name, result in everything.items() if result and result != PLAUSIBLE}
    return [
        f"Check the mask of {name}: unless its anatomy is unusual, {cause}." for name, cause in mismatches.items()
    ], []
