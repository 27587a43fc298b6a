"""Ignite handlers and metrics for validation and evaluation."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce

from ..bundle.weights import load_weights
from ..data.cases import list_unannotated_labels
from ..data.layouts.published import find_test_part
from ..labels import Labels, get_ignore_id
from ..metrics.names import OBJECT_METRIC_NAMES, format_metric
from ..metrics.overlap import ALL_EMPTY_DICE, compute_case_dice
from ..settings import Settings
from ..transforms.reading import get_predicted_instances, to_image
from .provenance import build_provenance, describe_weights
from .scores import SURFACE_TOLERANCE, Scores

logger = logging.getLogger(__name__)


def get_scored_masks(state: Any, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference and the prediction of the evaluator's case, without the labels that nobody annotated.

    Training ignores the background of such a case. Scoring needs it, to count the annotated labels' false positives.
    """
    [case], [output] = state.batch, state.output
    reference, prediction = (np.asarray(output[key])[0] for key in ("label", "pred"))
    if unannotated := [labels[name] for name in list_unannotated_labels(case, labels)]:
        return reference * (reference != get_ignore_id(labels)), prediction * ~np.isin(prediction, unannotated)
    return reference, prediction


class CaseDice(Metric):
    """The mean Dice over cases as `evaluate` computes it, with each case counted once over all ranks.

    Ignored pixels, and cases that are empty in both masks, are excluded. The result is 1 if every case is.

    Args:
        settings: The model's settings. The masks hold the ids of `settings.labels`.
    """

    def __init__(self, settings: Settings) -> None:
        self.labels = settings.labels
        super().__init__()

    @reinit__is_reduced
    def reset(self) -> None:
        self.dice_sum, self.case_count = 0.0, 0

    def iteration_completed(self, engine: Any) -> None:
        if engine.state.batch[0].get("counted", True):
            self.update(get_scored_masks(engine.state, self.labels))

    @reinit__is_reduced
    def update(self, masks: tuple[np.ndarray, np.ndarray]) -> None:
        dice = compute_case_dice(*masks, self.labels)
        if not math.isnan(dice):
            self.dice_sum += dice
            self.case_count += 1

    @sync_all_reduce("dice_sum", "case_count")
    def compute(self) -> float:
        return self.dice_sum / self.case_count if self.case_count else ALL_EMPTY_DICE


class LoadWeights:
    """Loads the weights strictly as the evaluator starts, so that it never runs without them.

    It sets `engine.state.weights_provenance` for `WriteScores`.

    Args:
        weights: The path of the weights file.
        settings: The settings that the network was built from. They must equal the weights' own.
    """

    def __init__(self, weights: str, settings: Settings) -> None:
        self.weights, self.settings = weights, settings

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self.load_network_weights)

    def load_network_weights(self, engine: Any) -> None:
        load_weights(engine.network, self.weights, self.settings)
        engine.state.weights_provenance = describe_weights(Path(str(self.weights)), self.settings)


class WriteScores:
    """Scores each case, and at the end writes `cases.csv`, `scores.json` and `report.html`.

    Args:
        settings: The settings whose `labels` are scored.
        output_dir: The directory to write to.
        paper: `grid` is the size that the paper resizes masks to, or None. `dice` and `iou` are its figures, which the
            report shows only for the dataset that `on` names.
        surface_tolerance: The tolerance of surface Dice, in mm where the image has a spacing and else in pixels.
    """

    def __init__(
        self, settings: Settings, output_dir: str, paper: dict[str, Any], surface_tolerance: float = SURFACE_TOLERANCE
    ) -> None:
        self.output_directory = Path(str(output_dir))
        self.scores = Scores(settings.labels, paper, surface_tolerance, self.output_directory)
        self.cases: list[dict[str, Any]] = []  # without their tensors

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: self.output_directory.mkdir(parents=True, exist_ok=True))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.add_case)
        engine.add_event_handler(Events.COMPLETED, self.write_files)

    def add_case(self, evaluator: Any) -> None:
        [case], (reference, prediction) = evaluator.state.batch, get_scored_masks(evaluator.state, self.scores.labels)
        self.scores.add_case(case["name"], to_image(case["image"]), reference, prediction)
        if (
            "instances" in case
            and (predicted_ids := get_predicted_instances(evaluator.state.output[0]["pred"])) is not None
        ):
            part = find_test_part(case)
            self.scores.add_objects(reference, np.asarray(case["instances"])[0], predicted_ids, part)
        metadata = {key: value for key, value in case.items() if isinstance(value, str | int)}
        self.cases.append(metadata | {"image": case["image"].meta["filename_or_obj"]})

    def write_files(self, evaluator: Any) -> None:
        predictions = self.cases[0].get("predictions_directory")
        predictor = {"predictions": predictions} if predictions else getattr(evaluator.state, "weights_provenance", {})
        summary = self.scores.write_files(self.output_directory, build_provenance(predictor, self.cases))
        dice, iou = (format_metric(summary[metric], metric) for metric in ("dice", "iou"))
        logger.info("Dice %s and IoU %s over %d cases. See %s", dice, iou, summary["cases"], self.output_directory)
        if objects := summary.get("objects"):
            scores = (f"{name} {format_metric(objects[key], key)}" for key, name in OBJECT_METRIC_NAMES.items())
            logger.info("Objects: %s", ", ".join(scores))
