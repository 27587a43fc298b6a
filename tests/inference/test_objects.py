"""Objects from a mock network, whose logits are the image's red and green channels."""

import csv
import json
import logging

import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage

from edgeseg import InputError, Segmenter
from edgeseg.inference import segmenter as segmenter_module
from edgeseg.inference.batch import predict_files
from edgeseg.inference.runners.base import Runner
from edgeseg.postprocessing.contours import trace_polygons
from edgeseg.postprocessing.instances import quantize_logits, separate_objects
from edgeseg.reporting.objects import measure_objects
from edgeseg.settings import Settings

OBJECT_SETTINGS = {"scale": 0.625, "pixel_size": 0.25, "instance_radius": 8, "object_diameter": 11}


class ChannelRunner(Runner):
    batch_size = 5

    def __init__(self, channel_count):
        self.channel_count = channel_count

    def compute_logits(self, images):
        return (images.transpose(0, 3, 1, 2)[:, : self.channel_count] - np.float32(127.5)) / 32


@pytest.fixture
def create_segmenter(monkeypatch):
    def create(image_pixel_size=None, flips=False, **changes):
        settings = Settings("picture", "Mock", {"nucleus": 1}, 128, **OBJECT_SETTINGS | changes)
        runners = [(ChannelRunner(settings.out_channels), settings)]
        monkeypatch.setattr(segmenter_module, "load_runners", lambda *_: runners)
        monkeypatch.setattr(segmenter_module, "select_model_files", lambda *_: [])
        return Segmenter("mock", pixel_size=image_pixel_size, flips=flips)

    return create


def draw_touching_discs(row_count=4, radius=12):
    """Return rows of four overlapping pairs of discs."""
    y, x = np.mgrid[: row_count * 4 * radius, : 24 * radius]
    centres = [
        ((4 * row + 2) * radius, (6 * pair + shift) * radius)
        for row in range(row_count)
        for pair in range(4)
        for shift in (2, 3.8)
    ]
    depth = 1 - np.min([np.hypot(y - centre_y, x - centre_x) for centre_y, centre_x in centres], axis=0) / radius
    return (255 * np.dstack([depth > 0, (1.5 * depth).clip(0, 1), 0 * depth])).astype(np.uint8)


def read_table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(("radius", "pixel_size"), [(12, None), (24, 0.125), (6, 0.5), (3, 1)])
def test_touching_objects_are_separated_on_the_image_grid(create_segmenter, radius, pixel_size):
    image, segmenter = draw_touching_discs(radius=radius), create_segmenter()
    ids = segmenter.segment_instances(image, pixel_size=pixel_size)
    assert (ids.shape, np.unique(ids).tolist()) == (image.shape[:2], list(range(33)))
    assert ((ids > 0) == (image[..., 0] > 0)).mean() > 0.98
    np.testing.assert_array_equal(segmenter(image, pixel_size=pixel_size), ids > 0)
    np.testing.assert_array_equal(create_segmenter(pixel_size, flips=True).segment_instances(image), ids)


def test_watershed_fills_holes_discards_specks_and_keeps_objects_without_a_marker():
    foreground, distances = np.zeros((12, 40), bool), np.full((12, 40), -2.0)
    foreground[1:11, 1:21], foreground[1:6, 25:30], foreground[9, 35] = True, True, True
    foreground[7:9, 3:5] = foreground[5, 10:12] = False  # a hole in one object, and a gap between two
    distances[2:6, 2:8] = distances[2:6, 14:20] = 2
    ids = separate_objects(foreground, quantize_logits(distances), min_area=10)
    assert ids[7, 3] == ids[3, 3] != ids[3, 15]
    assert ids[5, 10] == ids[9, 35] == 0
    assert len({0, ids[3, 3], ids[3, 15], ids[3, 27]}) == len(np.unique(ids)) == 4


def test_assumed_pixel_size_is_logged_and_refused_only_when_contradicted(create_segmenter, caplog):
    segmenter, small = create_segmenter(), draw_touching_discs(row_count=8, radius=6)
    with caplog.at_level(logging.WARNING):
        assert segmenter.segment_instances(draw_touching_discs(row_count=8, radius=9)).max() == 64
    assert "0.25 µm" in caplog.text
    with pytest.raises(InputError, match=r"contradict the assumed 0.25 µm.*--pixel-size"):
        segmenter(small)
    assert segmenter.segment_instances(small, pixel_size=0.25).max() == 64
    assert segmenter.segment_instances(small[:24]).max() == 8
    assert not segmenter.segment_instances(np.zeros((1, 1, 3), np.uint8)).any()


@pytest.mark.parametrize("pixel_size", [0, -1, float("nan"), True, "0.5", 0.00025, 250])
def test_invalid_pixel_size_is_refused(create_segmenter, pixel_size):
    with pytest.raises(InputError, match=r"pixel.size"):
        create_segmenter().segment_instances(draw_touching_discs(1), pixel_size=pixel_size)


def test_weights_without_objects_resample_or_refuse(create_segmenter):
    image = draw_touching_discs(1)
    assert (create_segmenter(0.5, instance_radius=None)(image) == (image[..., 0] > 0)).all()
    with pytest.raises(InputError, match="do not separate objects"):
        create_segmenter(instance_radius=None).segment_instances(image)
    with pytest.raises(InputError, match="record no pixel size"):
        create_segmenter(0.5, instance_radius=None, pixel_size=None)


@pytest.mark.parametrize("seed", range(5))
def test_polygons_are_simple_and_have_the_area_of_their_pixels(seed):
    is_inside = np.random.default_rng(seed).random((20, 30)) > 0.35
    polygons, areas = trace_polygons(is_inside), []
    assert len(polygons) == ndimage.label(is_inside)[1]
    for polygon in polygons:
        for index, ring in enumerate(polygon):
            assert ring[0] == ring[-1] and len(set(map(tuple, ring))) == len(ring) - 1
            x, y = np.transpose(ring)
            areas.append((x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2)
            assert (areas[-1] > 0) == (index == 0)
    assert sum(areas) == is_inside.sum()


def test_measurements_of_a_rectangle_and_a_disc():
    y, x = np.mgrid[:100, :100]
    ids = 3 * (np.hypot(y - 60, x - 60) < 30)
    ids[:2, 4:10] = 1
    rectangle, disc = measure_objects(ids, 0.5, offset=(100, 200))
    expected = {"centroid_x": 107, "centroid_y": 201, "area_pixels": 12, "area_um2": 3, "touches_edge": 1}
    assert rectangle.row.items() >= expected.items()
    assert rectangle.polygons == [[[[104, 200], [110, 200], [110, 202], [104, 202], [104, 200]]]]
    found = [disc.row[name] for name in ("perimeter_um", "major_axis_um", "minor_axis_um", "touches_edge")]
    assert found == pytest.approx([30 * np.pi, 30, 30, 0], rel=0.015)
    [doubled] = measure_objects(ids, None, selected_ids={1}, downsample=2)
    assert (doubled.row["area_pixels"], doubled.polygons[0][0][2], "area_um2" in doubled.row) == (48, [20, 4], False)


def test_predict_writes_resumes_and_protects_objects(create_segmenter, tmp_path):
    output, paths = tmp_path / "out", [tmp_path / "a.png", tmp_path / "b.png"]
    for row_count, path in enumerate(paths, 1):
        PIL.Image.fromarray(draw_touching_discs(row_count)).save(path)
    predict_files(create_segmenter(), paths[:1], output, preview=True)
    predict_files(create_segmenter(0.25), paths[1:], output)
    ids, rows = tifffile.imread(output / "b_instances.tif"), read_table(output / "objects.csv")
    np.testing.assert_array_equal(np.asarray(PIL.Image.open(output / "b_seg.png")) > 0, ids > 0)
    assert [row["object_count"] for row in read_table(output / "measurements.csv")] == ["8", "16"]
    assert [(row["mask"], row["area_um2"] == "") for row in rows] == [("a_seg.png", True)] * 8 + [
        ("b_seg.png", False)
    ] * 16
    assert [int(row["area_pixels"]) for row in rows[8:]] == np.bincount(ids.ravel())[1:].tolist()
    features = json.loads((output / "b_objects.geojson").read_text())["features"]
    assert [feature["properties"]["classification"]["name"] for feature in features] == ["nucleus"] * 16

    inode = (output / "objects.csv").stat().st_ino
    assert predict_files(create_segmenter(0.25), paths[1:], output) == []
    assert (output / "objects.csv").stat().st_ino == inode
    (output / "objects.csv").unlink()
    assert predict_files(create_segmenter(0.25), paths, output) == [output / "a_seg.png"]
    assert len(read_table(output / "objects.csv")) == 24

    for name in ("objects.csv", "a_objects.geojson", "a_instances.tif"):
        content = (output / name).read_bytes()
        (output / name).write_bytes(content + b" ")
        with pytest.raises(InputError, match=f"{name} has been edited"):
            predict_files(create_segmenter(), paths, output)
        (output / name).write_bytes(content)

    predict_files(create_segmenter(instance_radius=None), paths[:1], output)
    assert not (output / "a_instances.tif").exists()
    assert {row["mask"] for row in read_table(output / "objects.csv")} == {"b_seg.png"}
    counts = {row["mask"]: row["object_count"] for row in read_table(output / "measurements.csv")}
    assert counts == {"a_seg.png": "", "b_seg.png": "16"}
