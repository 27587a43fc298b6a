import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from edgeseg.evaluation.scores import Scores
from edgeseg.io.images import RgbImage
from edgeseg.labels import SYNAPSE_LABELS
from edgeseg.reporting import thumbnails
from edgeseg.reporting.overlays import PREDICTION_COLOUR, TRUTH_COLOUR


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words.append(data)


def find_right_edge(link, colour):
    """Return where the outline of `colour` ends, as a fraction of the width."""
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(link.removeprefix("data:image/jpeg;base64,")))), int)
    return np.nonzero(np.abs(pixels - colour).max(axis=2) < 50)[1].max() / pixels.shape[1]


def test_the_report_shows_scores_and_ranked_cases(run_cli, tmp_path):
    widths = {"exact": 80, "café {1} &amp;": 10, "c": 40, "d": 20, "e": 60}
    for name, width in widths.items():
        for directory, file, columns in (("images", name, 0), ("labels", name, 80), ("masks", f"{name}_seg", width)):
            array = np.full((60, 100), width if directory == "images" else 0, np.uint8)
            array[20:40, :columns] = 255
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(array).save(tmp_path / directory / f"{file}.png")
    options = ["--data", tmp_path, "--split", "all", "--predictions", tmp_path / "masks", "--labels", "<script>x"]
    run_cli("evaluate", "mambaulite_isic2018", *options, "--output", tmp_path / "out")
    page, scores = Page(tmp_path / "out" / "report.html"), json.loads((tmp_path / "out" / "scores.json").read_text())

    low, high = scores["intervals"]["iou"]
    assert f"IoU 0.5250 {low:.4f} to {high:.4f} {scores['paper_protocol']['iou']:.4f}" in page.text
    assert not any(part in page.text for part in ("Published", "0.9057", "0.8361"))
    assert f"Predictions {tmp_path / 'masks'}" in page.text
    assert f"<script>x {scores['dice']:.4f} 0.5250" in page.text
    assert "Worst : Dice 0.2222 café {1} &amp; Median : Dice 0.6667 c Best : Dice 1.0000 exact" in page.text
    assert not page.tags & {"script", "link"}
    assert np.allclose(
        [find_right_edge(link, PREDICTION_COLOUR) for link in page.links],
        [0.1, 0.4, 0.8, 0.1, 0.2, 0.4, 0.6, 0.8],
        atol=0.01,
    )
    assert np.allclose([find_right_edge(link, TRUTH_COLOUR) for link in page.links[:2]], 0.8, atol=0.01)
    assert "café" in (tmp_path / "out" / "cases.csv").read_text("utf-8-sig")


def test_a_report_of_one_case_and_of_empty_masks(tmp_path):
    empty, image = np.zeros((1, 3000), np.uint8), RgbImage(np.zeros((1, 3000, 3), np.uint8))
    scores = Scores({"a": 1}, {"grid": None})
    scores.add_case("nothing", image, empty, empty)
    scores.write_files(tmp_path)
    assert Page(tmp_path / "report.html").links == []
    scores.add_case("<img src=x>\udce9", image, empty + 1, empty)
    scores.write_files(tmp_path)
    page = Page(tmp_path / "report.html")
    assert r"Only case : Dice 0.0000 <img src=x>\udce9" in page.text
    assert len(page.links) == 1


def test_the_report_shows_the_distribution_and_the_ten_worst_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_MEMORY_BYTES", 10_000)
    scores, image = Scores({"a": 1}, {"grid": None}, 2, tmp_path), RgbImage(np.zeros((10, 100, 3), np.uint8))
    widths = np.random.default_rng(0).permutation(np.arange(10, 91, 5))
    for width in widths:
        reference, prediction = np.zeros((2, 10, 100), np.uint8)
        reference[:, :90], prediction[:, :width] = 1, 1
        scores.add_case(f"width{width}", image, reference, prediction)
    scores.write_files(tmp_path)
    page = Page(tmp_path / "report.html")
    assert re.findall(r"width(\d+)", page.text.partition("The 10 worst cases")[2]) == [*map(str, range(10, 60, 5))]
    assert np.allclose(
        [find_right_edge(link, PREDICTION_COLOUR) for link in page.links[3:]], np.arange(10, 60, 5) / 100, atol=0.01
    )
    assert "Recall 17 0.1111 0.2000 0.3333 0.5556 0.7778 0.9111 1.0000" in page.text
    assert "Size error -44.4%" in page.text
    bins = re.findall(r'title="Dice (\S+) to \S+ (\d+)"', (tmp_path / "report.html").read_text())
    assert (bins[4], bins[-1], sum(int(count) for _, count in bins)) == (("0.20", "1"), ("0.95", "2"), 17)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cases.csv", "report.html", "scores.json"]


@pytest.mark.parametrize(
    ("paper_dataset", "dataset", "labels", "expected"),
    [
        ("ISIC 2018", "ISIC 2018", {"lesion": 1}, True),
        ("ISIC 2018", "ISIC 2017", {"lesion": 1}, False),
        ("ISIC 2018", "ISIC 2018", {"lesion": 1, "hair": 2}, False),
        ("ISIC 2017, by the challenge's winner", "ISIC 2017", {"lesion": 1}, True),
        ("Synapse", "Synapse (BTCV)", SYNAPSE_LABELS, True),
        ("Synapse", "Synapse (TransUNet)", SYNAPSE_LABELS, True),
        ("Synapse", "Synapse (BTCV)", {"liver": 5}, False),
        ("Synapse", "Synapse (BTCV)", SYNAPSE_LABELS | {"esophagus": 9}, False),
        ("Synapse", "nnU-Net", SYNAPSE_LABELS, False),
        (None, None, {"lesion": 1}, False),
    ],
)
def test_published_figures_are_shown_only_for_their_dataset(paper_dataset, dataset, labels, expected, tmp_path):
    scores, mask = Scores(labels, {"grid": None, "dice": 0.9057, "on": paper_dataset}), np.ones((4, 4), np.uint8)
    scores.add_case("case", RgbImage(np.zeros((4, 4, 3), np.uint8)), mask, mask)
    scores.write_files(tmp_path, {"dataset": dataset})
    text = Page(tmp_path / "report.html").text
    assert [part in text for part in (f"Published on {paper_dataset}", "0.9057", "not measured here")] == [expected] * 3
