import numpy as np
import pytest

from edgeseg.data.layouts.published import find_test_part
from edgeseg.evaluation.scores import Scores
from edgeseg.io.images import RgbImage
from edgeseg.metrics.objects import compute_object_sums, summarize_object_scores


def parse_ids(text):
    """Return one row of pixels, with a digit for each id and a dot for background."""
    return np.array([[int(digit) for digit in text.replace(".", "0")]])


def score_images(*pairs):
    scores = summarize_object_scores(compute_object_sums(*map(parse_ids, pair)) for pair in pairs)
    return [scores[metric] for metric in ("aji", "pq", "f1", "object_dice")]


# The reference, the prediction, and the expected AJI, PQ, F1 and object Dice.
CASES = {
    "exact": ("11.222", "77.333", [1, 1, 1, 1]),
    "shifted": ("1111.", ".1111", [3 / 5, 3 / 5, 1, 3 / 4]),
    "disjoint": ("11..", "..11", [0, 0, 0, 0]),
    "no_prediction": ("11", "..", [0, 0, 0, 0]),
    "no_reference": ("..", "11", [0, 0, 0, 0]),
    "missed": ("111.2", "111..", [3 / 4, 2 / 3, 2 / 3, (3 / 4 + 1) / 2]),
    "false_positive": ("111..", "111.2", [3 / 4, 2 / 3, 2 / 3, (1 + 3 / 4) / 2]),
    # AJI uses the prediction twice: (4 + 2) / (6 + 6). The two pairs have Dice 0.8 and 0.5.
    "merged": ("111122", "111111", [1 / 2, (4 / 6) / 1.5, 2 / 3, ((4 * 0.8 + 2 * 0.5) / 6 + 0.8) / 2]),
    "split": ("111111", "111122", [4 / (6 + 2), (4 / 6) / 1.5, 2 / 3, (0.8 + (4 * 0.8 + 2 * 0.5) / 6) / 2]),
    # An IoU of exactly 0.5 is no match for PQ, and a coverage of exactly 50% is a detection for GlaS.
    "half": ("1111", "11..", [1 / 2, 0, 1, 2 / 3]),
    "two_halves": ("1111", "1122", [2 / (4 + 2), 0, 2 / 3, 2 / 3]),
    "under_half": ("11111", "11...", [2 / 5, 0, 0, 4 / 7]),
    # AJI pairs by IoU, with object 1 (2/5 against 3/10). GlaS pairs by intersection, with object 2.
    "iou_or_intersection": (
        "11111.......",
        "1122222222..",
        [2 / (5 + 8), 0, 2 / 3, (6 / 13 + (2 * 4 / 7 + 8 * 6 / 13) / 10) / 2],
    ),
}


@pytest.mark.parametrize(("reference", "prediction", "expected"), CASES.values(), ids=CASES)
def test_object_metrics_by_hand(reference, prediction, expected):
    assert score_images((reference, prediction)) == pytest.approx(expected)


def test_aji_and_pq_average_images_and_the_glas_metrics_pool_objects():
    scores = score_images(("112233", "112233"), ("11", ".."), ("..", ".."))
    assert scores == pytest.approx([1 / 2, 1 / 2, 2 * 3 / (4 + 3), (6 / 8 + 1) / 2])


def test_a_dataset_without_objects_has_no_scores():
    assert score_images(("..", "..")) == score_images() == [None] * 4


def test_the_ids_may_be_large_and_of_any_integer_type():
    reference, prediction = parse_ids("111122.3"), parse_ids("11111.22")
    large_ids = (reference * 80).astype(np.uint8), (prediction * 2_000_000_000).astype(np.uint32)
    assert compute_object_sums(*large_ids) == compute_object_sums(reference, prediction)


def test_many_objects_need_no_dense_table():
    ids = np.arange(1, 250_001).reshape(500, 500)
    assert set(summarize_object_scores([compute_object_sums(ids, ids[::-1])]).values()) == {1}


def test_different_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"\(1, 2\), found \(1, 1\)"):
        compute_object_sums(parse_ids("11"), parse_ids("1"))


def test_scores_report_each_part_of_glas_and_exclude_ignored_pixels():
    ids, scores = np.array([[1, 1, 2, 2, 0, 0]]), Scores({"gland": 1}, {"grid": None})
    reference, image = np.array([[1, 1, 1, 1, 255, 255]], np.uint8), RgbImage(np.zeros((1, 6, 3), np.uint8))
    for name, predicted in (("testA_1", np.array([[1, 1, 2, 2, 3, 3]])), ("testB_1", ids.clip(max=1))):
        scores.add_case(name, image, reference, (predicted > 0).view(np.uint8))
        scores.add_objects(reference, ids, predicted, find_test_part({"name": name, "dataset": "GlaS"}))
    objects = scores.build_summary()["objects"]
    assert (objects["aji"], objects["reference_count"], objects["predicted_count"]) == (0.75, 4, 3)
    assert [objects[part]["object_dice"] for part in ("test_a", "test_b")] == pytest.approx([1, 2 / 3])
