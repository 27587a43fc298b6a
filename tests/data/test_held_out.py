"""Which cases `Cases` gives for training and scoring, given the metadata of weights."""

import json
import shutil

import pytest

from edgeseg.data.cases import read_case
from edgeseg.data.splits import get_split_names
from edgeseg.errors import InputError
from edgeseg.evaluation.cases import Cases
from edgeseg.settings import Settings
from tests.data.samples import LESION, SQUARE, save_image, save_lesions

SETTINGS = Settings("picture", "MambaULite", LESION, 32)


@pytest.fixture
def save_metadata(tmp_path_factory):
    """Returns the path of mock weights with the anonymized metadata of a run on `cases`."""

    def save(cases, listed=None):
        weights = tmp_path_factory.mktemp("weights") / "model.pt"
        weights.touch()
        weights.with_suffix(".json").write_text(json.dumps(cases.build_metadata({}, listed).anonymize().to_json()))
        return weights

    return save


def select_names(directory, weights, split):
    cases = Cases(directory, SETTINGS, weights).select(split)
    assert {(case["dataset"], case["split"]) for case in cases} == {("images and labels", split)}
    return [case["name"] for case in cases], cases[0]["excluded_count"]


@pytest.mark.parametrize("size", [None, (64, 64)])
def test_the_split_follows_renamed_and_resized_images(tmp_path, save_metadata, size):
    save_lesions(tmp_path / "a", range(12), "patient_")
    cases = Cases(tmp_path / "a", SETTINGS, fold=2)
    weights = save_metadata(cases)
    assert "patient_" not in weights.with_suffix(".json").read_text()
    save_lesions(tmp_path / "b", range(12), "x", size)
    for split in ("train", "val"):
        expected = [case["name"].replace("patient_", "x") for case in cases.checked(split)]
        assert select_names(tmp_path / "b", weights, split) == (expected, 0)


def test_trained_images_are_excluded_and_counted(tmp_path, save_metadata, caplog):
    save_lesions(tmp_path / "a/train", range(6))
    save_lesions(tmp_path / "a/val", [6])
    weights = save_metadata(Cases(tmp_path / "a", SETTINGS))
    for split, seeds in {"train": [0, 1], "val": [2], "test": [3, 4, 5, 6, 7]}.items():
        save_lesions(tmp_path / "b" / split, seeds, "x", (64, 64))
    assert select_names(tmp_path / "b", weights, "test") == (["x6", "x7"], 3)
    assert "Excluded 3 of 5 test cases" in caplog.text
    assert select_names(tmp_path / "b", weights, "train") == (["x0", "x1"], 0)
    assert len(select_names(tmp_path / "b", weights, "all")[0]) == 8
    with pytest.raises(InputError, match="trained on all 1 val cases"):
        select_names(tmp_path / "b", weights, "val")


def test_ancestors_teachers_and_listed_cases_count_as_trained(tmp_path, save_metadata):
    for name, seeds in {
        "ancestor": [0],
        "teacher": [1],
        "b/train": [2, 3],
        "b/val": [0, 1, 4],
        "c/test": range(6),
    }.items():
        save_lesions(tmp_path / name, seeds)
    listed = {"train": [{key: str(tmp_path / f"ancestor/{key}s/0.png") for key in ("image", "label")}], "val": []}
    student = Cases(tmp_path / "b", SETTINGS, save_metadata(Cases(None, SETTINGS), listed))
    student.add_teacher(Cases(tmp_path / "teacher", SETTINGS).build_metadata({}, {}))
    assert get_split_names(student.report.splits) == {"train": ["0", "2", "3"], "val": ["4"], "test": []}
    assert select_names(tmp_path / "c", save_metadata(student), "test") == (["4", "5"], 4)


def test_fine_tuning_draws_a_validation_split_if_its_own_was_trained_on(tmp_path, save_metadata):
    for name, seeds in {"a/train": [0, 1, 2], "a/val": [3], "b/train": [4, 5, 6], "b/val": [0]}.items():
        save_lesions(tmp_path / name, seeds)
    cases = Cases(tmp_path / "b", SETTINGS, save_metadata(Cases(tmp_path / "a", SETTINGS)))
    names = get_split_names(cases.report.splits)
    assert (len(names["val"]), sorted(names["train"] + names["val"])) == (1, ["4", "5", "6"])


def test_a_dropped_copy_does_not_join_the_validation_split(tmp_path, save_metadata):
    save_lesions(tmp_path / "train", range(3))
    save_lesions(tmp_path / "train", [3], "copy", (64, 64))
    save_lesions(tmp_path / "val", [3])
    assert select_names(tmp_path, save_metadata(Cases(tmp_path, SETTINGS)), "val") == (["3"], 0)


def test_one_case_is_scored_on_itself_with_a_warning(tmp_path, save_metadata, caplog):
    save_lesions(tmp_path, [0])
    assert select_names(tmp_path, save_metadata(Cases(tmp_path, SETTINGS)), "val") == (["0"], 0)
    assert "score overstates accuracy" in caplog.text


def test_the_runs_ignore_id_applies_to_its_own_dataset_only(tmp_path, save_metadata):
    save_image(tmp_path / "a/images/a.png")
    save_image(tmp_path / "a/labels/a.png", SQUARE * 2)
    weights = save_metadata(Cases(tmp_path / "a", SETTINGS, ignore_id=2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save_image(tmp_path / "b/images/a.png")
    for name, expected in {"a": 255, "b": 1}.items():
        [case] = Cases(tmp_path / name, SETTINGS, weights).select("all")
        assert read_case(case, "picture", LESION)[1].max() == expected
