"""Scores for each case and label, by the default protocol and the papers', and their summary."""

import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from ..errors import InputError
from ..io.images import Image
from ..labels import Labels, get_ignore_id
from ..metrics import overlap
from ..metrics.aggregation import compute_bootstrap_interval, compute_case_scores, compute_defined_mean
from ..metrics.names import METRIC_NAMES, PAPER_METRICS
from ..metrics.objects import ObjectSums, compute_object_sums, summarize_object_scores
from ..metrics.surface_distance import build_searches, compute_hd95, compute_surface_dice, extract_surfaces
from ..reporting.csv_table import format_row, write_table
from ..reporting.html_report import write_report
from ..reporting.thumbnails import ThumbnailStore
from ..utils.atomic import write_json
from .provenance import matches_paper

logger = logging.getLogger(__name__)

Row = dict[str, Any]

SURFACE_TOLERANCE = 2.0  # mm where the image has a spacing, else pixels


def clear_ignored_pixels(
    reference: np.ndarray, prediction: np.ndarray, labels: Labels
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return both masks with background at the reference's ignored pixels, and whether any other pixel exists."""
    scored = reference != get_ignore_id(labels)
    if scored.all():
        return reference, prediction, True
    return reference * scored, prediction * scored, bool(scored.any())


def measure_masks(
    reference: np.ndarray, prediction: np.ndarray, ids: list[int]
) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Return the overlap counts, and each id's pair of surfaces."""
    surfaces = zip(extract_surfaces(reference, ids), extract_surfaces(prediction, ids), strict=True)
    return overlap.count_overlap(reference, prediction, ids), list(surfaces)


def score_case(
    image: Image, reference: np.ndarray, prediction: np.ndarray, ids: list[int], grid: int | None, tolerance: float
) -> list[Row]:
    """Return a row for each id. `grid` is the size that the paper resizes masks to, and `tolerance` surface Dice's."""
    counts, surfaces = paper_counts, paper_surfaces = measure_masks(reference, prediction, ids)
    if grid is not None:
        resized_reference, resized_prediction = (
            np.asarray(PIL.Image.fromarray(mask).resize((grid, grid), PIL.Image.Resampling.NEAREST))
            for mask in (reference, prediction)
        )
        paper_counts, paper_surfaces = measure_masks(resized_reference, resized_prediction, ids)
    hd95, surface_dice = [], []
    for pair in surfaces:
        searches = build_searches(*pair, image.spacing)
        hd95.append(compute_hd95(searches))
        surface_dice.append(compute_surface_dice(searches, tolerance))
    # The papers inherit this from TransUNet: a label absent from the reference scores 1 if predicted, and else 0.
    absent, predicted = paper_counts[1] == 0, paper_counts[2] > 0
    columns: dict[str, Any] = {
        "dice": overlap.compute_dice(counts),
        "iou": overlap.compute_iou(counts),
        "hd95": hd95,
        "paper_dice": np.where(absent, predicted, overlap.compute_dice(paper_counts)),
        "paper_iou": np.where(absent, predicted, overlap.compute_iou(paper_counts)),
        "paper_hd95": np.nan_to_num([compute_hd95(build_searches(*pair), pooled=True) for pair in paper_surfaces]),
        "hd95_unit": ["pixels" if image.spacing is None else "mm"] * len(ids),
        "surface_dice": surface_dice,
        "surface_tolerance": [tolerance] * len(ids),
        "precision": overlap.compute_precision(counts),
        "recall": overlap.compute_recall(counts),
        "size_error": overlap.compute_size_error(counts),
        "reference_pixels": counts[1],
        "predicted_pixels": counts[2],
    }
    return [{name: np.asarray(values)[index].item() for name, values in columns.items()} for index in range(len(ids))]


class Scores:
    """Accumulates the scores of cases, and writes `cases.csv`, `scores.json` and `report.html`.

    Args:
        labels: The names and ids to score.
        paper: The paper's `grid`, its figures, and in `on` the name of their dataset.
        surface_tolerance: The tolerance of surface Dice, in mm where the image has a spacing and else in pixels.
        temporary_directory: Where thumbnails are buffered. The default is the system's.
    """

    def __init__(
        self,
        labels: Labels,
        paper: dict[str, Any],
        surface_tolerance: float = SURFACE_TOLERANCE,
        temporary_directory: Path | None = None,
    ) -> None:
        if type(surface_tolerance) not in (int, float) or not 0 <= surface_tolerance < math.inf:
            raise InputError(f"surface_tolerance: expected a non-negative number, found {surface_tolerance!r}")
        self.labels, self.paper, self.surface_tolerance = labels, paper, float(surface_tolerance)
        self.rows: list[Row] = []
        self.object_sums: list[tuple[str | None, ObjectSums]] = []  # with each case's part of the test set
        self.thumbnails = ThumbnailStore(temporary_directory)

    def add_case(self, name: str, image: Image, reference: np.ndarray, prediction: np.ndarray) -> None:
        reference, prediction, has_scored_pixels = clear_ignored_pixels(reference, prediction, self.labels)
        ids = list(self.labels.values())
        rows = score_case(image, reference, prediction, ids, self.paper["grid"], self.surface_tolerance)
        if not has_scored_pixels:  # The papers' protocol would score its labels as absent.
            rows = [row | {f"paper_{metric}": math.nan for metric in PAPER_METRICS} for row in rows]
        self.rows += [{"case": name, "label": label, **row} for label, row in zip(self.labels, rows, strict=True)]
        self.thumbnails.add_case(name, image, reference, prediction)

    def add_objects(
        self, reference: np.ndarray, reference_ids: np.ndarray, predicted_ids: np.ndarray, part: str | None = None
    ) -> None:
        """Score the objects of the last case, without the pixels that its mask `reference` ignores."""
        is_scored = reference != get_ignore_id(self.labels)
        sums = compute_object_sums(reference_ids * is_scored, predicted_ids * is_scored)
        self.object_sums.append((part, sums))
        scores = {
            metric: math.nan if value is None else value for metric, value in summarize_object_scores([sums]).items()
        }
        self.rows[-1] |= scores | {"reference_objects": sums.reference_count, "predicted_objects": sums.predicted_count}

    def summarize_objects(self) -> dict[str, Any]:
        """Return the entry "objects" of `scores.json`, if every case has objects to score."""
        if len(self.object_sums) < len(self.rows):
            if self.object_sums:
                message = "Objects are not scored, because only %d of %d predictions have a NAME_instances.tif."
                logger.warning(message, len(self.object_sums), len(self.rows))
            return {}

        def summarize_part(part: str | None) -> dict[str, Any]:
            cases = [sums for name, sums in self.object_sums if part in (None, name)]
            return summarize_object_scores(cases) | {
                "reference_count": sum(sums.reference_count for sums in cases),
                "predicted_count": sum(sums.predicted_count for sums in cases),
            }

        parts = sorted({name for name, _ in self.object_sums if name})
        return {"objects": summarize_part(None) | {part: summarize_part(part) for part in parts}}

    def compute_means(self, metrics: Iterable[str], prefix: str = "") -> dict[str, Any]:
        by_label = {label: [row for row in self.rows if row["label"] == label] for label in self.labels}
        by_case = {metric: compute_case_scores(self.rows, prefix + metric).values() for metric in metrics}
        return {
            **{metric: compute_defined_mean(values) for metric, values in by_case.items()},
            "intervals": {metric: compute_bootstrap_interval(values) for metric, values in by_case.items()},
            "labels": {
                label: {metric: compute_defined_mean(row[prefix + metric] for row in rows) for metric in by_case}
                for label, rows in by_label.items()
            },
        }

    def build_summary(self) -> dict[str, Any]:
        paper_means = self.compute_means(PAPER_METRICS, "paper_")
        return {
            "cases": len(self.rows) // len(self.labels),
            **self.compute_means(METRIC_NAMES),
            "hd95_unit": " and ".join(sorted({row["hd95_unit"] for row in self.rows})),
            "hd95_undefined": sum(math.isnan(row["hd95"]) and row["dice"] == 0 for row in self.rows),
            "surface_tolerance": self.surface_tolerance,
            **self.summarize_objects(),
            "paper_protocol": paper_means | {"grid": self.paper["grid"], "hd95_unit": "pixels"},
        }

    def write_files(self, output_directory: Path, provenance: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Write the three files, and return the content of `scores.json`. `provenance` is `build_provenance`'s."""
        summary = self.build_summary() | {"provenance": dict(provenance or {})}
        has_paper_data = matches_paper(self.paper, summary["provenance"].get("dataset"), self.labels)
        write_table(output_directory / "cases.csv", [format_row(row) for row in self.rows])
        write_json(output_directory / "scores.json", summary)
        published = self.paper if has_paper_data else None
        write_report(output_directory / "report.html", summary, published, self.rows, self.thumbnails)
        return summary
