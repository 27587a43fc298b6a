"""`predict` on whole slides and regions, with a model that thresholds its input."""

import csv
import json
import os

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from edgeseg.cli.main import main
from edgeseg.inference.segmentation import Segmentation
from edgeseg.io.paths import list_inputs
from edgeseg.io.reading import read_image
from edgeseg.io.scale import override_pixel_size
from edgeseg.settings import Settings
from tests.cli.mock_segmenter import read_rows, snapshot_files
from tests.io.slide_files import GLASS, NUCLEUS, STROMA, create_glass, draw_disc, save_pyramid


class ThresholdSegmenter:
    """Its objects are the connected dark areas. Blocks are 380 pixels at the weights' pixel size."""

    fingerprint = "threshold"

    def __init__(self, bundle, pixel_size, **options):
        options = {"scale": 1, "pixel_size": 0.25, "instance_radius": 4} | self.overrides
        self.settings = Settings("picture", "Mock", options.pop("labels", ["nucleus"]), 59, **options)
        self.pixel_size = pixel_size

    def apply_pixel_size(self, image):
        return override_pixel_size(image, self.pixel_size)

    def compute_segmentation(self, image):
        self.calls.append((image.shape, image.pixel_size))
        mask = (image.pixels[..., 0] < self.threshold).astype(np.uint8)
        if not self.settings.has_objects:
            return Segmentation(mask * np.uint8(self.settings.ids[-1]))
        return Segmentation(mask, ndimage.label(mask)[0])

    segment_checked = compute_segmentation


@pytest.fixture
def model(monkeypatch):
    mock = type("Segmenter", (ThresholdSegmenter,), {"calls": [], "overrides": {}, "threshold": 128})
    monkeypatch.setattr("edgeseg.inference.segmenter.Segmenter", mock)
    monkeypatch.setattr("edgeseg.inference.slides.MAX_SINGLE_BLOCK_PIXELS", 400**2)
    return mock


def predict(path, *options):
    return main(["predict", "mock", str(path), "--output", str(path.parent / "out"), *options])


def read_objects(directory):
    return list(csv.DictReader((directory / "objects.csv").read_text().splitlines()))


def create_mosaic():
    """Return 1300 x 1100 pixels with 17 x 14 nuclei, whose spacing is no divisor of the block size."""
    pixels = create_glass(1100, 1300)
    pixels[100:1000, 100:1200] = STROMA
    for y in range(130, 970, 63):
        for x in range(130, 1170, 63):
            draw_disc(pixels, x, y, 14)
    return pixels


def assert_same_objects(ids, foreground):
    expected, count = ndimage.label(foreground)
    assert np.array_equal(ids != 0, foreground)
    assert len(np.unique(ids[foreground].astype(int) * (count + 1) + expected[foreground])) == count == ids.max()
    assert len(np.unique(ids[foreground])) == count


def test_a_slide_has_the_outputs_of_the_whole_image(tmp_path, model, caplog):
    pixels, out = create_mosaic(), tmp_path / "out"
    assert predict(save_pyramid(tmp_path / "a.svs", pixels, layout="svs"), "--preview") == 0
    assert len(model.calls) > 9 and "100% of the tissue" in caplog.text
    Image.fromarray(pixels).save(tmp_path / "b.png")
    assert predict(tmp_path / "b.png", "--pixel-size", "0.25") == 0
    ids = tifffile.imread(out / "a_instances.tif")
    assert_same_objects(ids, pixels[..., 0] < 128)
    assert np.array_equal(tifffile.imread(out / "a_seg.tif"), Image.open(out / "b_seg.png"))
    for name in ("a_seg.tif", "a_instances.tif"):
        with tifffile.TiffFile(out / name) as tiff:
            assert tiff.pages.first.is_tiled and len(tiff.series[0].levels) == 3
        assert read_image(out / name, "picture").pixel_size == 0.25
    slide_row, image_row = (row | {"input": "", "mask": ""} for row in read_rows(out))
    assert slide_row == image_row and slide_row["object_count"] == str(17 * 14)
    rows = read_objects(out)
    slide_rows, image_rows = (
        sorted(list(row.values())[4:] for row in rows if row["mask"] == name) for name in ("a_seg.tif", "b_seg.png")
    )
    assert slide_rows == image_rows
    for feature in json.loads((out / "a_objects.geojson").read_text())["features"]:
        x, y = np.mean(feature["geometry"]["coordinates"][0], axis=0).astype(int)
        assert ids[y, x] == feature["properties"]["measurements"]["object_id"]
    assert (out / "previews" / "a_preview.png").is_file() and not (out / "a_seg.png").exists()


@pytest.mark.parametrize("seed", range(6))
def test_objects_of_any_size_and_shape_stay_whole(tmp_path, model, seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(300, 300)), 2 + seed)
    foreground = np.kron(noise > 0, np.ones((4, 4), bool))
    pixels = np.where(foreground[..., None], NUCLEUS, STROMA).astype(np.uint8)
    assert predict(save_pyramid(tmp_path / "a.svs", pixels)) == 0
    ids = tifffile.imread(tmp_path / "out" / "a_instances.tif")
    assert_same_objects(ids, foreground)
    areas = [int(row["area_pixels"]) for row in read_objects(tmp_path / "out")]
    assert areas == np.bincount(ids.ravel())[1:].tolist()


@pytest.mark.parametrize("size", [29, 95, 127, 381])
def test_blocks_that_disagree_neither_split_nor_merge_touching_objects(tmp_path, model, size):
    def segment_with_jitter(self, image):
        self.calls.append(image.shape)
        ids = image.pixels[..., 0] * np.int32(256) + image.pixels[..., 1]
        ids = ndimage.shift(ids, len(self.calls) % 3 - 1, order=0, mode="nearest")
        return Segmentation(ids != 0, np.unique(ids, return_inverse=True)[1] + 1)

    model.compute_segmentation, count = segment_with_jitter, 800 // size
    squares = np.dstack([*np.mgrid[:count, :count] + 20, np.full((count, count), 99)]).astype(np.uint8)
    assert predict(save_pyramid(tmp_path / "a.svs", squares.repeat(size, 0).repeat(size, 1))) == 0
    assert len(read_objects(tmp_path / "out")) == count**2


@pytest.mark.parametrize("factors", [(1,), (1, 4, 16)])
@pytest.mark.parametrize("fill", [GLASS, (0, 0, 0), (255, 255, 255), None])
def test_background_is_skipped_and_pale_or_small_tissue_is_not(tmp_path, model, fill, factors):
    pixels = create_glass(2000, 2400)
    pixels[200:500, 200:500] = NUCLEUS
    pixels[1500:1700, 300:500] = 242, 232, 238
    draw_disc(pixels, 400, 1600, 12, (215, 205, 230))
    draw_disc(pixels, 1200, 900, 12, (215, 205, 230))
    pixels[:, 1700:] = fill or 0
    options = {}
    if fill is None:
        pixels, options = np.dstack([pixels, np.uint8(255) * pixels.any(axis=2)]), {"extrasamples": ["unassalpha"]}
    model.threshold = 225
    assert predict(save_pyramid(tmp_path / "a.svs", pixels, factors, **options)) == 0
    assert [row["centroid_x"] for row in read_objects(tmp_path / "out")] == ["350.0", "1200.5", "400.5"]
    segmented_fraction = sum(height * width for (height, width), _ in model.calls) / (2000 * 2400)
    assert segmented_fraction < (0.6 if fill != GLASS else 0.25)


def test_the_level_suits_the_weights(tmp_path, model):
    model.overrides = {"pixel_size": 0.62, "scale": 0.5}
    pixels = create_glass(1101, 1303)
    pixels[400:800, 200:1000] = NUCLEUS
    assert predict(save_pyramid(tmp_path / "a.svs", pixels)) == 0
    assert {pixel_size for _, pixel_size in model.calls} == {1}
    assert np.array_equal(tifffile.imread(tmp_path / "out" / "a_seg.tif"), 255 * (pixels[..., 0] < 128))
    (row,) = read_objects(tmp_path / "out")
    assert [float(row[name]) for name in ("centroid_x", "centroid_y", "area_um2")] == [600, 600, 20000]


@pytest.mark.parametrize("name", ["a.svs", "a.png"])
def test_a_region_gives_the_objects_of_its_crop(tmp_path, model, name, capsys):
    pixels, path, out = create_mosaic(), tmp_path / name, tmp_path / "out"
    if name == "a.svs":
        save_pyramid(path, pixels)
    else:
        Image.fromarray(pixels).save(path)
    assert predict(path, "--region", "1000,0,301,10") == 1
    assert f"{path}: --region 1000,0,301,10 is not inside its 1300x1100" in capsys.readouterr().err
    assert predict(path, "--region", "319,290,600,500", "--preview") == 0
    expected = np.zeros(pixels.shape[:2], bool)
    expected[290:790, 319:919] = pixels[290:790, 319:919, 0] < 128
    ids = tifffile.imread(out / "a_instances.tif")
    assert_same_objects(ids, expected)
    for row in read_objects(out):
        assert ids[int(float(row["centroid_y"])), int(float(row["centroid_x"]))] == int(row["object_id"])
    assert float(read_rows(out)[0]["area_percent"]) == pytest.approx(expected.sum() / 3000, rel=1e-4)
    files = snapshot_files(out)
    assert predict(path, "--region", "0,0,600,500") == 1
    assert snapshot_files(out) == files


def test_a_small_pyramid_keeps_its_png_and_weights_need_no_objects(tmp_path, model):
    model.overrides = {"pixel_size": None, "instance_radius": None, "labels": {"a": 3, "b": 7}}
    pixels, out = create_mosaic(), tmp_path / "out"
    assert predict(save_pyramid(tmp_path / "a.tif", pixels), "--preview") == 0
    for name in ("a_seg.png", "a_seg.tif"):
        assert np.array_equal(Image.open(out / name), 7 * (pixels[..., 0] < 128))
    assert [row["area_pixels"] for row in read_rows(out)] == ["0", str((pixels[..., 0] < 128).sum())]


def test_a_slide_without_a_pixel_size_is_checked(tmp_path, model, caplog, capsys):
    pixels = np.full((448, 448, 3), STROMA, np.uint8)
    pixels[(np.mgrid[:448, :448] % 8 < 4).all(0)] = NUCLEUS
    path, model.overrides = save_pyramid(tmp_path / "a.svs", pixels, pixel_size=None), {"object_diameter": 60}
    assert predict(path) == 1
    assert "Assuming" in caplog.text and "contradict" in capsys.readouterr().err
    assert predict(path, "--pixel-size", "0.5") == 0


def test_a_slide_is_skipped_only_while_it_is_unchanged(tmp_path, model, monkeypatch):
    monkeypatch.setattr("edgeseg.inference.outputs.MAX_HASHED_TIFF_BYTES", 0)
    path = save_pyramid(tmp_path / "a.svs", create_mosaic())
    assert predict(path) == 0
    call_count = len(model.calls)
    assert predict(path) == 0 and len(model.calls) == call_count
    os.utime(path, (0, 0))
    assert predict(path) == 0 and len(model.calls) == 2 * call_count
    assert predict(save_pyramid(path, create_mosaic()[::-1])) == 1
    save_pyramid(tmp_path / "out" / "b.svs", create_glass(600, 600))
    assert list(list_inputs([tmp_path / "out"], "picture")) == [tmp_path / "out" / "b.svs"]


def test_an_empty_slide_has_no_objects(tmp_path, model):
    assert predict(save_pyramid(tmp_path / "a.svs", create_glass(600, 600), pixel_size=None), "--preview") == 0
    assert not model.calls and read_rows(tmp_path / "out")[0]["object_count"] == "0"


def test_weights_that_resize_whole_images_refuse_a_large_slide(tmp_path, model, monkeypatch, capsys):
    monkeypatch.setattr("edgeseg.io.rasters.MAX_PIXELS", 1000)
    model.overrides = {"scale": None, "pixel_size": None, "instance_radius": None}
    assert predict(save_pyramid(tmp_path / "a.svs", create_glass(64, 64))) == 1
    assert "histology bundle" in capsys.readouterr().err
