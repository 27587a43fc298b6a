"""Object ids from each kind of mask."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest

from edgeseg import InputError
from edgeseg.io.images import RgbImage
from edgeseg.io.instances import read_instances
from edgeseg.io.masks import read_mask
from edgeseg.reporting.objects import measure_objects, write_geojson

LABELS, IMAGE = {"nucleus": 1}, RgbImage(np.zeros((20, 40, 3), np.uint8))
BOXES = [(2, 2, 10, 10), (10, 2, 18, 10), (24, 8, 32, 16)]  # left, top, right, bottom. The first two touch.
IDS = np.zeros(IMAGE.shape, np.int32)
for box_id, (left, top, right, bottom) in enumerate(BOXES, 1):
    IDS[top:bottom, left:right] = box_id


def read_ids(path, ids=None):
    return read_instances(path, IMAGE, LABELS, read_mask(path, IMAGE, LABELS, ids))


def list_corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def build_feature(box, class_name=None, object_type="annotation"):
    properties = {"objectType": object_type} | ({"classification": {"name": class_name}} if class_name else {})
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [list_corners(*box)]},
        "properties": properties,
    }


def save_features(directory, features):
    (directory / "a.geojson").write_text(json.dumps(features))
    return directory / "a.geojson"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (IDS * 300).astype(np.uint16)),
        ("a.tif", IDS * 70000),
        ("a_anno.bmp", IDS.astype(np.uint8)),
        ("colours.png", np.array([[0, 0, 0], [0, 0, 255], [0, 255, 0], [255, 0, 0]], np.uint8)[IDS]),
    ],
)
def test_id_images(tmp_path, name, values):
    PIL.Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(read_ids(tmp_path / name), IDS)


def test_nifti_ids(tmp_path):
    nibabel.save(nibabel.Nifti1Image(IDS.T[..., None] * 300, np.eye(4)), tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(read_ids(tmp_path / "a.nii.gz"), IDS)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_binary_mask_gives_connected_components(tmp_path, name):
    PIL.Image.fromarray((IDS > 0) * np.uint8(255)).save(tmp_path / name)
    np.testing.assert_array_equal(read_ids(tmp_path / name), np.array([0, 1, 1, 2])[IDS])


def test_ignored_pixels_are_no_object(tmp_path):
    PIL.Image.fromarray(np.where(IDS == 3, 255, IDS).astype(np.uint8)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_ids(tmp_path / "a.png", {1: 1, 255: 255}), IDS % 3)


def test_xml_outlines(tmp_path):
    vertices = ["".join(f'<Vertex X="{x + 0.5}" Y="{y + 0.5}"/>' for x, y in list_corners(*box)) for box in BOXES]
    regions = "".join(f"<Region>{text}</Region>" for text in vertices)
    (tmp_path / "a.xml").write_text(f"<Annotations><Annotation>{regions}</Annotation></Annotations>")
    np.testing.assert_array_equal(read_ids(tmp_path / "a.xml"), IDS)


def test_predicted_geojson_is_read_back_exactly(tmp_path):
    ids = np.random.default_rng(0).integers(4, size=IMAGE.shape)
    write_geojson(tmp_path / "a.geojson", measure_objects(ids, None), "nucleus")
    np.testing.assert_array_equal(read_ids(tmp_path / "a.geojson"), ids)


@pytest.mark.parametrize("class_name", [None, "Nucleus", "Tumor"])
@pytest.mark.parametrize("region_class", [None, "Region*", "Stroma"])
def test_geojson_regions_of_interest_are_not_objects(tmp_path, class_name, region_class):
    features = [*(build_feature(box, class_name) for box in BOXES), build_feature((0, 0, 40, 20), region_class)]
    np.testing.assert_array_equal(read_ids(save_features(tmp_path, features)), IDS)


def test_geojson_cells_classes_and_ignored_regions(tmp_path):
    cell = build_feature((0, 0, 12, 12), None, "cell") | {"nucleusGeometry": build_feature(BOXES[0])["geometry"]}
    path = save_features(tmp_path, [build_feature(BOXES[2], "Ignore*"), cell])
    np.testing.assert_array_equal(read_mask(path, IMAGE, LABELS), np.array([0, 1, 0, 255])[IDS])
    path = save_features(tmp_path, [build_feature(box, name) for box, name in zip(BOXES, "aba", strict=True)])
    np.testing.assert_array_equal(read_mask(path, IMAGE, {"a": 4, "b": 7}), np.array([0, 4, 7, 4])[IDS])
    assert not read_ids(save_features(tmp_path, {"type": "FeatureCollection", "features": []})).any()
    with pytest.raises(InputError, match="no outline lies in the 40x20 image"):
        read_ids(save_features(tmp_path, [build_feature((100, 100, 120, 120))]))
