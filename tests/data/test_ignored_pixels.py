import json

import numpy as np
import pytest

from edgeseg.data.cases import read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.errors import InputError
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import AFFINE, LESION, MASK, SQUARE, run_check, save_image, save_volume, write_dataset_json
from tests.io.files import save_nifti

LIVER = np.uint8(MASK == 5)


def save_studies(directory, segment_lists):
    """Save a study for each segment list, numbered as 3D Slicer does."""
    studies = {}
    for name, segments in segment_lists.items():
        save_volume(directory / f"{name}.nii.gz")
        mask = sum(index * (SYNAPSE_LABELS.get(segment) == MASK) for index, segment in enumerate(segments, 1))
        save_nifti(directory / f"labels/final/{name}.nii.gz", np.uint8(mask), AFFINE)
        label_info = [{"name": segment, "idx": index} for index, segment in enumerate(segments, 1)]
        studies[name] = {"image": {}, "labels": {"final": {"ext": ".nii.gz", "info": {"label_info": label_info}}}}
    (directory / "datastore_v2.json").write_text(json.dumps({"objects": studies}))


def test_studies_are_read_by_their_segment_lists(tmp_path):
    save_studies(tmp_path, {"complete": list(reversed(SYNAPSE_LABELS)), "partial": ["tumour", "liver"]})
    complete, partial = find_dataset(tmp_path, "ct").cases
    np.testing.assert_array_equal(read_case(complete, "ct", SYNAPSE_LABELS)[1], MASK)
    np.testing.assert_array_equal(read_case(partial, "ct", SYNAPSE_LABELS)[1], np.where(LIVER, 5, 255))
    np.testing.assert_array_equal(read_case(partial, "ct", {"Liver": 1})[1], LIVER)


def test_studies_with_no_complete_segment_list_are_refused(tmp_path):
    save_studies(tmp_path, {"a": ["liver"]})
    [problem] = run_check(tmp_path, "ct", SYNAPSE_LABELS).problems
    assert all(part in problem for part in ("background", "found liver", "--labels"))
    assert run_check(tmp_path, "ct", {"liver": 1}).problems == []


@pytest.mark.parametrize("ignore_id", [2, 255])
@pytest.mark.parametrize("declaration", ["dataset.json", "only ignore", "other name", "labels"])
def test_the_ignore_label_of_a_one_label_image(tmp_path, ignore_id, declaration):
    mask = SQUARE.copy()
    mask[0] = ignore_id
    save_image(tmp_path / "images/a.png")
    save_image(tmp_path / "labels/a.png", mask)
    named = {"dataset.json": LESION, "only ignore": {}, "other name": {"mole": 1}}
    if declaration in named:
        write_dataset_json(tmp_path, labels=named[declaration] | {"Ignore": ignore_id})
    report = run_check(tmp_path, labels=LESION if declaration in named else LESION | {"ignore": ignore_id})
    assert (list(report.label_counts), report.problems) == (["lesion"], [])
    assert "ignored pixels of 1 case" in str(report)
    mask[0] = 255
    np.testing.assert_array_equal(read_case(report.dataset.cases[0], "picture", LESION)[1], mask)


def test_nnunet_with_an_empty_case_and_an_ignored_slice(tmp_path):
    sparse = LIVER.copy()
    sparse[..., 0] = 2
    for name, mask in {"a": sparse, "b": LIVER * 0}.items():
        save_volume(tmp_path / f"imagesTr/{name}_0000.nii.gz")
        save_nifti(tmp_path / f"labelsTr/{name}.nii.gz", mask, AFFINE)
    write_dataset_json(tmp_path, labels={"background": 0, "liver": 1, "ignore": 2}, channel_names={"0": "CT"})
    report = run_check(tmp_path, "ct", {"liver": 1})
    assert (report.dataset.labels, report.problems) == ({"liver": 1}, [])
    mask = read_case(report.dataset.cases[0], "ct", SYNAPSE_LABELS)[1]
    np.testing.assert_array_equal(mask, np.uint8([0, 5, 255])[sparse])


@pytest.mark.parametrize(
    ("channel_count", "content", "cause"),
    [
        (2, {}, "multi-channel, with 2 channels"),
        (1, {"modality": {"0": "T2", "1": "ADC"}}, "multi-channel"),
        (2, {"training": [{"image": "imagesTr/a.nii.gz", "label": "labelsTr/a.nii.gz"}]}, "multi-channel"),
        (2, {"training": [{"image": ["a.nii", "b.nii"], "label": "c.nii"}]}, "multi-channel"),
        (1, {"labels": {"background": 0, "kidney": [1, 2], "tumour": 2}}, r"region-based \(kidney=\[1, 2\]\)"),
    ],
)
def test_unsupported_nnunet_data_name_their_cause(tmp_path, channel_count, content, cause):
    for channel in range(channel_count):
        save_volume(tmp_path / f"imagesTr/a_{channel:04}.nii.gz")
    save_nifti(tmp_path / "labelsTr/a.nii.gz", MASK, AFFINE)
    write_dataset_json(tmp_path, **content)
    with pytest.raises(InputError, match=cause):
        find_dataset(tmp_path, "ct")


def test_nnunet_rgb_images_are_not_multi_channel(tmp_path):
    save_image(tmp_path / "imagesTr/a_0000.png")
    save_image(tmp_path / "labelsTr/a.png", SQUARE)
    write_dataset_json(tmp_path, labels=LESION, channel_names={"0": "R", "1": "G", "2": "B"})
    assert run_check(tmp_path).problems == []


def test_training_with_an_ignore_label_in_the_labels_option(tmp_path, run_cli):
    save_image(tmp_path / "data/images/a.png")
    save_image(tmp_path / "data/labels/a.png", SQUARE)
    options = ["--labels", "mole=1,ignore=2", "--image-size", 32, "--epochs", 1, "--batch-size", 2]
    run_cli("train", "mambaulite_ph2", "--data", tmp_path / "data", "--output", tmp_path / "run", *options)
    metadata = json.loads((tmp_path / "run/models/model.json").read_text())
    assert (metadata["labels"], metadata["ignore_id"]) == ({"mole": 1}, 2)
