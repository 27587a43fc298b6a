import re

import numpy as np
import pytest

from edgeseg.data.phantoms import generate_abdomen
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import run_check, write_dataset_json
from tests.io.files import axial, save_nifti

SAMED_IDS = np.uint8([0, 7, 4, 3, 2, 5, 8, 1, 6])


def save_volumes(directory, seeds, transform=np.asarray, ids=range(9)):
    for seed in seeds:
        volume, mask = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(seed))
        save_nifti(directory / f"images/{seed}.nii", transform(volume.pixels), volume.affine)
        save_nifti(directory / f"labels/{seed}.nii", transform(np.uint8(ids)[mask]), volume.affine)


def save_slices(directory, transform, ids=range(9)):
    volume, mask = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(0))
    image, label = axial(volume.pixels.clip(-125, 275) + 125) / 400, axial(np.float32(ids)[mask])
    (directory / "train_npz").mkdir()
    for index in range(6, 10):
        path = directory / f"train_npz/case0005_slice{index:03}.npz"
        np.savez(path, image=transform(image[index]), label=transform(label[index]))


@pytest.mark.parametrize(
    ("transform", "ids", "cause"),
    [
        (np.transpose, range(9), "mirrored or transposed"),
        (np.flipud, range(9), "mirrored or transposed"),
        (np.fliplr, range(9), "mirrored or transposed"),
        (np.rot90, range(9), "rotated"),
        (np.asarray, SAMED_IDS, "aorta looks like spleen"),
        (np.transpose, SAMED_IDS, "another order .* and the slices are transposed"),
        (np.asarray, [0, 1, 2, 4, 3, 5, 6, 7, 8], "left_kidney looks like right_kidney"),
        (np.asarray, [0, 1, 2, 3, 4, 5, 8, 7, 6], "pancreas looks like stomach"),
    ],
)
def test_a_copy_with_other_conventions_is_refused(tmp_path, transform, ids, cause):
    save_slices(tmp_path, transform, ids)
    [problem] = run_check(tmp_path, "ct", SYNAPSE_LABELS).problems
    assert "not Synapse's" in problem
    assert re.search(cause, problem)


def test_other_ids_are_refused_for_a_subset_of_organs_until_they_are_named(tmp_path):
    save_slices(tmp_path, np.asarray, SAMED_IDS)
    assert run_check(tmp_path, "ct", {"spleen": 7}).problems
    write_dataset_json(tmp_path, labels={name: int(SAMED_IDS[value]) for name, value in SYNAPSE_LABELS.items()})
    assert run_check(tmp_path, "ct", SYNAPSE_LABELS).problems == []


@pytest.mark.parametrize(
    ("transform", "ids"),
    [
        pytest.param(lambda array: np.rot90(array, 2), range(9), id="prone"),
        pytest.param(np.rot90, range(9), id="sideways"),
        pytest.param(lambda array: array[..., :2], range(9), id="partial"),
        pytest.param(np.asarray, [0, 1, 0, 0, 4, 5, 6, 7, 8], id="no left kidney or gallbladder"),
        pytest.param(np.asarray, [0] * 9, id="empty"),
    ],
)
def test_ordinary_volumes_pass(tmp_path, transform, ids):
    save_volumes(tmp_path, range(2), transform, ids)
    report = run_check(tmp_path, "ct", SYNAPSE_LABELS)
    assert report.problems == []
    assert "Check the mask" not in str(report)


def test_situs_inversus_is_a_note_and_a_mirrored_split_is_a_problem(tmp_path):
    save_volumes(tmp_path / "train", range(5))
    save_volumes(tmp_path / "test", [5, 6], np.flipud)
    report = run_check(tmp_path, "ct", SYNAPSE_LABELS)
    assert (report.problems, str(report).count("Check the mask")) == ([], 2)
    save_volumes(tmp_path / "test", [7], np.flipud)
    assert "3 of 3 test cases" in run_check(tmp_path, "ct", SYNAPSE_LABELS).problems[0]
