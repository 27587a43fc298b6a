import csv
import re
import shutil

import numpy as np
import pytest

from edgeseg.errors import InputError
from edgeseg.evaluation.comparison import compare_scores
from edgeseg.evaluation.scores import Scores
from edgeseg.io.images import RgbImage

FORMAT_1_COLUMNS = ["case", "label", "dice", "iou", "hd95", "paper_dice", "paper_iou", "paper_hd95", "hd95_unit"]


def write_scores(directory, widths, labels=("liver", "spleen"), reference_width=100, tolerance=2):
    """`widths` is the first label's predicted width by case. The second label is always exact."""
    scores = Scores({name: id for id, name in enumerate(labels, 1)}, {"grid": None}, tolerance)
    for name, width in widths.items():
        reference, prediction = np.zeros((2, 2, 100), np.uint8)
        reference[0, :reference_width], prediction[0, :width] = 1, 1
        reference[1] = prediction[1] = 2
        scores.add_case(name, RgbImage(np.zeros((2, 100, 3), np.uint8)), reference, prediction)
    scores.write_files(directory)
    return directory


def parse_lines(text):
    return {name: cells for name, *cells in (re.split(r" {2,}", line) for line in text.splitlines())}


def test_a_consistent_small_gain_is_significant(tmp_path):
    widths = np.arange(10, 90, 10)
    a = write_scores(tmp_path / "a", {f"café{width}": width for width in widths})
    b = write_scores(tmp_path / "b", {f"café{width}": width + 2 for width in widths[::-1]})
    gains = 2 * (widths + 2) / (widths + 102) - 2 * widths / (widths + 100)
    text = compare_scores(a, b)
    lines = parse_lines(text)
    count, _, _, difference, interval, p_value = lines["Dice"]
    low, high = map(float, interval.split(" to "))
    assert (count, difference) == ("8", f"{gains.mean() / 2:+.4f}")
    assert gains.min() / 2 < low < gains.mean() / 2 < high < gains.max() / 2
    assert float(p_value) == pytest.approx(2 / 2**8, abs=1e-5)  # All 8 signs agree.
    assert lines["liver"][3] == f"{gains.mean():+.4f}"
    assert lines["spleen"] == ["8", "1.0000", "1.0000", "+0.0000", "+0.0000 to +0.0000", "1"]
    assert re.findall(r"café(\d+)", text) == [str(width) for width in widths]
    assert parse_lines(compare_scores(b / "scores.json", a / "cases.csv"))["Dice"][3] == f"{-gains.mean() / 2:+.4f}"


def test_format_1_scores_and_a_single_case(tmp_path):
    a, b = write_scores(tmp_path / "a", {"x": 50}), write_scores(tmp_path / "b", {"x": 50})
    rows = list(csv.DictReader((a / "cases.csv").read_text().splitlines()))
    with (a / "cases.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, FORMAT_1_COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    lines = parse_lines(compare_scores(a, b))
    assert lines["Dice"] == ["1", "0.8333", "0.8333", "+0.0000", "-", "1"]
    assert "HD95" in lines
    assert "Precision" not in lines


def test_unpaired_false_positives_and_different_tolerances_are_reported(tmp_path):
    a = write_scores(tmp_path / "a", {"x": 0}, reference_width=0)
    b = write_scores(tmp_path / "b", {"x": 5}, reference_width=0, tolerance=5)
    text = compare_scores(a, b)
    assert "Only B predicts a label that the reference lacks: liver in x." in text
    assert "Surface Dice is not compared, because surface_tolerance differs." in text
    assert parse_lines(text)["liver"][0] == "0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": {"x": 1, "z": 1}}, "cases differ. Only in A: y. Only in B: z."),
        ({"widths": {"x": 1}}, "cases differ. Only in A: y. Only in B: none."),
        ({"labels": ["liver", "aorta"]}, "labels differ. Only in A: spleen. Only in B: aorta."),
        ({"reference_width": 60}, "Label liver of case x has 100 pixels in A and 60 in B"),
    ],
)
def test_evaluations_of_different_data_are_rejected(options, message, tmp_path):
    defaults = {"widths": {"x": 1, "y": 1}}
    with pytest.raises(InputError, match=message):
        compare_scores(write_scores(tmp_path / "a", **defaults), write_scores(tmp_path / "b", **defaults | options))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"case;label;dice\nx;a;1",
        b"case,label,dice\nx,a",
        b"case,label,dice\nx,a,1\nx,a,0",
        b"case,label\nx,a",
        b"\xff",
    ],
)
def test_an_invalid_table_is_rejected(content, tmp_path):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"cases\.csv: expected"):
        compare_scores(tmp_path, tmp_path)


def test_a_summary_needs_its_own_table(tmp_path):
    a, b = write_scores(tmp_path / "a", {"x": 50}), write_scores(tmp_path / "b", {"x": 60})
    with pytest.raises(InputError, match="different evaluations"):
        compare_scores(a / "scores.json", shutil.copy(b / "scores.json", a / "other.json"))
    (b / "cases.csv").unlink()
    with pytest.raises(InputError, match=r"cases\.csv does not exist"):
        compare_scores(a, b / "scores.json")


def test_comparison_does_not_import_torch(run_python):
    run_python("-c", "import sys, edgeseg.evaluation.comparison; assert 'torch' not in sys.modules")
