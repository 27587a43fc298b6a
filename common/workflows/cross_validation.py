"""Five-fold cross-validation: a run and its scores for each fold, and their mean and standard deviation."""

import json
import logging
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..bundle.metadata import read_weights_metadata
from ..bundle.paths import get_weights_path
from ..data.splits import FOLD_COUNT
from ..errors import find_root_cause
from ..utils.atomic import write_json
from ..utils.manifest import OutputConflictError, guard_outputs

logger = logging.getLogger(__name__)
SUMMARY_NAME = "folds.json"


def cross_validate(
    output_directory: Path,
    train_fold: Callable[[int, Path], None],
    evaluate_run: Callable[[Path, str, Path], None],
    overwrite: bool = False,
) -> None:
    """Train and evaluate each fold: on the test split or, if the dataset has none, on its validation split."""
    # Resuming refuses other data and settings, so an unedited summary in this directory is of the same input.
    with guard_outputs(output_directory, [SUMMARY_NAME], SUMMARY_NAME, overwrite):
        scores = []
        for fold in range(FOLD_COUNT):
            run_directory = output_directory / f"fold{fold}"
            train_fold(fold, run_directory)
            split = "test" if read_weights_metadata(get_weights_path(run_directory)).split["test"] else "val"
            scores.append(score_fold(run_directory, split, evaluate_run))
        write_summary(output_directory / SUMMARY_NAME, split, scores)


def score_fold(run_directory: Path, split: str, evaluate_run: Callable[[Path, str, Path], None]) -> dict:
    """Return a fold's scores. Score files that may not be replaced stay as they are, and do not stop a resumed run."""

    def evaluate_into(directory: Path) -> dict:
        evaluate_run(run_directory, split, directory)
        return json.loads((directory / "scores.json").read_bytes())

    try:
        return evaluate_into(run_directory / "eval" / split)
    except Exception as error:
        if not isinstance(conflict := find_root_cause(error), OutputConflictError):
            raise
    logger.warning("The scores of %s go to %s only, because %s", run_directory.name, SUMMARY_NAME, conflict)
    with tempfile.TemporaryDirectory() as temporary_directory:
        return evaluate_into(Path(temporary_directory))


def write_summary(path: Path, split: str, scores: list[dict]) -> None:
    summary = {
        "split": split,
        **summarize_folds(scores),
        "paper_protocol": summarize_folds([fold["paper_protocol"] for fold in scores]),
    }
    write_json(path, summary)
    for name, results in (("our", summary), ("the paper's", summary["paper_protocol"])):
        text = ", ".join("{} {mean:.4f} +/- {deviation:.4f}".format(key, **results[key]) for key in ("dice", "iou"))
        logger.info("Over %d folds on the %s split, by %s protocol: %s", FOLD_COUNT, split, name, text)


def summarize_folds(scores: list[dict]) -> dict:
    folds = {metric: [fold[metric] for fold in scores if fold[metric] is not None] for metric in ("dice", "iou")}
    return {
        metric: {"mean": statistics.mean(values), "deviation": statistics.stdev(values), "folds": values}
        for metric, values in folds.items()
    }
