import csv
import json
import shutil

import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou, compute_surface_dice
from scipy import ndimage

from edgeseg.errors import InputError
from edgeseg.evaluation.handlers import CaseDice
from edgeseg.evaluation.scores import Scores
from edgeseg.io.images import RgbImage, Volume
from edgeseg.labels import get_ignore_id
from edgeseg.metrics.names import METRIC_NAMES
from edgeseg.metrics.overlap import compute_mean_dice
from edgeseg.settings import Settings


def create_blob_mask(seed, shape):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return np.array([0, 3, 0, 7], np.uint8)[np.digitize(field, np.quantile(field, [0.2, 0.4, 0.8]))]


@pytest.mark.parametrize("shape", [(40, 31), (20, 17, 9)])
def test_scores_equal_monais(shape):
    reference, prediction = create_blob_mask(0, shape), create_blob_mask(1, shape)
    image = (
        Volume(reference, np.diag([0.7, 1.1, 3, 1])) if len(shape) == 3 else RgbImage(np.zeros((*shape, 3), np.uint8))
    )
    scores = Scores({"a": 3, "b": 7}, {"grid": None})
    scores.add_case("case", image, reference, prediction)
    for row, id in zip(scores.rows, (3, 7), strict=True):
        pair = [torch.from_numpy(mask == id)[None, None] for mask in (prediction, reference)]
        distance = compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=image.spacing)
        assert row["dice"] == pytest.approx(compute_dice(*pair).item())
        assert row["iou"] == pytest.approx(compute_iou(*pair).item())
        assert row["hd95"] == pytest.approx(distance.item())
        surface_dice = compute_surface_dice(*pair, [2], include_background=True, spacing=image.spacing)
        assert row["surface_dice"] == pytest.approx(surface_dice.item())
        assert row["hd95_unit"] == ("mm" if len(shape) == 3 else "pixels")


@pytest.mark.parametrize("seed", range(6))
def test_outlier_voxels_give_the_exact_distances(seed):
    rng, spacing = np.random.default_rng(seed), [0.7, 1.1, 3]
    reference = (np.linalg.norm(np.indices((70, 60, 30)) - 14, axis=0) < 11).astype(np.uint8)
    prediction = np.asfortranarray(np.roll(reference, seed, 0) | (rng.random(reference.shape) < 0.0003 * 2**seed))
    scores = Scores({"a": 1}, {"grid": None})
    scores.add_case("case", Volume(reference, np.diag([*spacing, 1])), reference, prediction)
    edges = [(mask > 0) & ~ndimage.binary_erosion(mask) for mask in (reference, prediction)]
    mm, voxels = (
        [ndimage.distance_transform_edt(~a, sampling)[b] for a, b in (edges, edges[::-1])] for sampling in (spacing, 1)
    )
    assert scores.rows[0]["hd95"] == pytest.approx(max(np.percentile(distances, 95) for distances in mm), rel=1e-12)
    assert scores.rows[0]["paper_hd95"] == pytest.approx(np.percentile(np.concatenate(voxels), 95), rel=1e-12)


def test_absent_labels_by_both_protocols(tmp_path):
    reference, prediction = np.zeros((2, 8, 8, 8), np.uint8)
    reference[:4, :4, :2], prediction[:4, :4, 2:4] = 1, 1
    reference[6:, 6:], prediction[6:, 6:] = 2, 2
    prediction[0, 7, 7] = 3
    scores = Scores({"moved": 1, "exact": 2, "invented": 3, "=absent()": 4}, {"grid": None})
    scores.add_case("@first", Volume(reference, np.diag([1, 1, 2.5, 1])), reference, prediction)
    scores.add_case("second", Volume(reference, np.eye(4)), reference, reference)
    summary = scores.write_files(tmp_path)
    assert summary["cases"] == 2
    assert summary["dice"] == pytest.approx((1 / 3 + 1) / 2)
    assert summary["intervals"]["dice"] == pytest.approx([1 / 3, 1])
    assert summary["paper_protocol"]["dice"] == pytest.approx(0.5)
    assert summary["hd95_undefined"] == 1
    assert summary["labels"]["=absent()"] == dict.fromkeys(METRIC_NAMES)
    rows = list(csv.DictReader((tmp_path / "cases.csv").read_text("utf-8-sig").splitlines()))
    assert (rows[0]["case"], rows[0]["hd95"], rows[0]["paper_hd95"]) == ("'@first", "5", "2")
    assert [row["dice"] for row in rows[:4]] == ["0", "1", "0", ""]
    assert rows[3]["label"] == "'=absent()"


def test_the_papers_grid():
    reference, prediction = np.zeros((2, 100, 100), np.uint8)
    reference[:50], prediction[:52] = 1, 1
    scores = Scores({"a": 1}, {"grid": 10})
    scores.add_case("case", RgbImage(np.zeros((100, 100, 3), np.uint8)), reference, prediction)
    assert (scores.rows[0]["iou"], scores.rows[0]["paper_iou"]) == (50 / 52, 1)


def score_masks(reference, prediction, labels, grid=None, **options):
    scores = Scores(labels, {"grid": grid}, **options)
    scores.add_case("case", RgbImage(np.zeros((*reference.shape, 3), np.uint8)), reference, prediction)
    return scores


@pytest.mark.parametrize(("tolerance", "expected"), [(0, 10 / 16), (1, 12 / 16), (2, 13 / 16), (2.9, 13 / 16), (5, 1)])
def test_precision_recall_size_error_and_surface_dice_by_hand(tolerance, expected):
    """Columns 0-5 and 1-10. Of their 16 points, 10 are at distance 0 and the rest at 1, 1, 2, 3, 4 and 5."""
    reference, prediction = np.zeros((2, 3, 12), np.uint8)
    reference[1, :6], prediction[1, 1:11] = 1, 1
    [row] = score_masks(reference, prediction, {"a": 1}, surface_tolerance=tolerance).rows
    assert (row["precision"], row["recall"], row["size_error"]) == (5 / 10, 5 / 6, 4 / 6)
    assert (row["reference_pixels"], row["predicted_pixels"]) == (6, 10)
    assert row["surface_dice"] == expected


def test_scores_of_a_missed_label_and_of_a_false_positive():
    mask = np.ones((4, 4), np.uint8)
    missed, false_positive = score_masks(mask, mask * 2, {"missed": 1, "false_positive": 2}).rows
    metrics = "precision", "recall", "size_error", "surface_dice"
    np.testing.assert_equal([missed[metric] for metric in metrics], [np.nan, 0, -1, 0])
    np.testing.assert_equal([false_positive[metric] for metric in metrics], [0, np.nan, np.nan, 0])


@pytest.mark.parametrize("tolerance", [-1, "2", np.nan])
def test_an_invalid_surface_tolerance_is_rejected(tolerance):
    with pytest.raises(InputError, match="surface_tolerance"):
        Scores({"a": 1}, {"grid": None}, tolerance)


@pytest.mark.parametrize("labels", [{"a": 3, "b": 7}, {"a": 3, "b": 255}])
def test_ignored_pixels_score_like_a_cropped_image(labels):
    reference, prediction = (create_blob_mask(seed, (40, 31)) for seed in (0, 1))
    reference[reference == 7], prediction[prediction == 7] = labels["b"], labels["b"]
    cropped = score_masks(reference[:25], prediction[:25], labels)
    reference[25:] = get_ignore_id(labels)
    original_prediction = prediction.copy()
    assert score_masks(reference, prediction, labels).rows == cropped.rows
    assert compute_mean_dice([(reference, prediction)], labels) == cropped.build_summary()["dice"]
    assert (prediction == original_prediction).all()


def test_ignored_pixels_change_no_resized_score_and_no_thumbnail():
    reference, prediction = (create_blob_mask(seed, (40, 31)) for seed in (0, 1))
    reference[10:20, 5:25] = 255
    first = score_masks(reference, prediction, {"a": 3, "b": 7}, grid=16)
    reference[10:20, 5:25] = prediction[10:20, 5:25] = 0
    second = score_masks(reference, prediction, {"a": 3, "b": 7}, grid=16)
    assert first.rows == second.rows
    assert first.thumbnails.read_jpeg("case") == second.thumbnails.read_jpeg("case")


def test_a_fully_ignored_case_has_no_score():
    summary = score_masks(np.full((4, 4), 255, np.uint8), np.ones((4, 4), np.uint8), {"a": 1}).build_summary()
    assert [summary[metric] for metric in METRIC_NAMES] == [None] * len(METRIC_NAMES)
    assert summary["paper_protocol"]["dice"] is None


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([([0, 0, 0], [0, 0, 0]), ([1, 1, 255], [1, 0, 1])], 2 / 3),
        ([([0, 0, 0], [0, 0, 0]), ([0, 0, 0], [1, 0, 0])], 0),
        ([([0, 0, 0], [0, 0, 0]), ([0, 0, 255], [0, 0, 1])], 1),
    ],
)
def test_validation_excludes_empty_cases_and_ignored_pixels(pairs, expected):
    masks, labels = np.array(pairs, np.uint8), {"a": 1}
    metric = CaseDice(Settings("picture", "MambaULite", labels, 32))
    for reference, prediction in masks:
        metric.update((reference, prediction))
    assert metric.compute() == compute_mean_dice(masks, labels) == expected


def test_weights_and_their_saved_masks_score_the_same(run_and_data, run_cli, tmp_path):
    run, data = run_and_data
    name = json.loads((run / "configs" / "metadata.json").read_text())["name"]
    run_cli("evaluate", run, "--data", data, "--output", tmp_path / "weights")
    run_cli("predict", run, data / "test" / "images", "--output", tmp_path / "masks")
    run_cli("evaluate", name, "--data", data, "--predictions", tmp_path / "masks", "--output", tmp_path / "saved")
    scores = json.loads((tmp_path / "weights" / "scores.json").read_text())
    assert scores["cases"] == len(list((data / "test" / "images").iterdir()))
    assert 0.3 < scores["iou"] < scores["dice"] < 1
    saved_scores = json.loads((tmp_path / "saved" / "scores.json").read_text())
    assert scores.pop("provenance")["weights"] == "model.pt"
    assert saved_scores.pop("provenance")["predictions"] == str(tmp_path / "masks")
    assert scores == saved_scores


def test_missing_predictions_give_no_scores(skin_run, image_dataset, run_cli, run_cli_expecting_error, tmp_path):
    run_cli("predict", skin_run, image_dataset / "test" / "images", "--output", tmp_path / "masks")
    missing = sorted((tmp_path / "masks").glob("*_seg.png"))[1]
    missing.unlink()
    options = ["--data", image_dataset, "--predictions", tmp_path / "masks", "--output", tmp_path]
    assert missing.name in run_cli_expecting_error("evaluate", skin_run, *options)
    assert not (tmp_path / "scores.json").exists()


def test_evaluation_uses_the_runs_split(image_dataset, run_cli, tmp_path):
    data, run = shutil.copytree(image_dataset / "train", tmp_path / "flat"), tmp_path / "run"
    run_cli("train", "mambaulite_ph2", "--data", data, "--output", run, "--image-size", 32, "--epochs", 1, "--fold", 3)
    run_cli("evaluate", run, "--data", data, "--split", "val", "--output", tmp_path)
    scored = [row["case"] for row in csv.DictReader((tmp_path / "cases.csv").read_text("utf-8-sig").splitlines())]
    assert scored == json.loads((run / "models" / "model.json").read_text())["split"]["val"]
    assert len(scored) == 3
