import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from edgeseg.errors import InputError
from edgeseg.io.reading import read_image
from edgeseg.settings import Settings
from edgeseg.transforms.reading import to_meta_tensor
from edgeseg.transforms.saved_predictions import ReadPredictiond

MASK = (np.arange(48).reshape(6, 8) > 20).astype(np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_image(path, pixels=MASK * 255):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


@pytest.fixture
def image_path(tmp_path):
    return write_image(tmp_path / "images" / "a_0000.png", MASK + 90)


def create_reader(directory, kind="picture"):
    return ReadPredictiond(Settings(kind, "MambaULite", {"lesion": 1}, 32, window=(0, 1)), directory)


def read_prediction(reader, image_path, name="a"):
    image = to_meta_tensor(read_image(image_path, reader.settings.kind), str(image_path))
    return reader({"name": name, "image": image})["pred"][0].numpy()


@pytest.mark.parametrize(
    "name",
    [
        "a.png",
        "A.TIF",
        "a_seg.png",
        "a_segmentation.bmp",
        "a-pred.png",
        "a_0000_mask.png",
        "a/a_seg.png",
        "a/lesion.png",
    ],
)
def test_a_mask_is_found_by_the_name_of_its_case_or_image(name, image_path, tmp_path):
    write_image(tmp_path / "masks" / name)
    write_image(tmp_path / "masks" / "ab.png", MASK * 0)
    assert (read_prediction(create_reader("masks"), image_path) == MASK).all()


def test_a_copy_of_the_image_is_not_a_candidate(image_path, tmp_path):
    write_image(tmp_path / "masks" / "a_seg.png")
    shutil.copy(image_path, "masks/a.png")
    assert (read_prediction(create_reader("masks"), image_path) == MASK).all()


def test_neither_the_image_nor_a_reference_beside_it_is_a_prediction(tmp_path):
    image_path = write_image(tmp_path / "a.bmp", MASK + 90)
    write_image(tmp_path / "a_anno.bmp", MASK * 0 + 255)
    with pytest.raises(InputError, match=r"no prediction for case a: .* a_seg\.png"):
        read_prediction(create_reader("."), image_path)
    write_image(tmp_path / "a_pred.png")
    assert (read_prediction(create_reader("."), image_path) == MASK).all()


def test_two_masks_for_one_case_are_ambiguous_unless_the_table_lists_one(image_path, tmp_path):
    write_image(tmp_path / "masks" / "-a.png", MASK * 0)
    write_image(tmp_path / "masks" / "-a_seg.png")
    with pytest.raises(InputError, match=r"ambiguous.* -a\.png, -a_seg\.png"):
        read_prediction(create_reader("masks"), image_path, "-a")
    (tmp_path / "masks" / "measurements.csv").write_text(f"input,mask\n{image_path},'-a_seg.png\n")
    assert (read_prediction(create_reader("masks"), image_path, "-a") == MASK).all()


def test_a_mask_is_never_used_for_two_images(tmp_path):
    train, test = (write_image(tmp_path / split / "1.png", MASK + len(split)) for split in ("train", "test"))
    write_image(tmp_path / "masks" / "1.png")
    reader = create_reader("masks")
    read_prediction(reader, train, "train_1")
    with pytest.raises(InputError, match=r"1\.png is ambiguous: its name matches both"):
        read_prediction(reader, test, "test_1")
    (tmp_path / "masks" / "measurements.csv").write_text(f"input,mask\n{train},1.png\n")
    with pytest.raises(InputError, match="is the mask of"):
        read_prediction(create_reader("masks"), test, "test_1")


def test_the_output_directory_of_nnunet(tmp_path):
    mask = np.stack([MASK] * 4, axis=2)
    (tmp_path / "masks").mkdir()
    nib.save(nib.Nifti1Image(mask.astype(np.int16) * 1040 - 1000, np.diag([1, 1, 2, 1])), "a_0000.nii.gz")
    nib.save(nib.Nifti1Image(mask, np.diag([1, 1, 2, 1])), "masks/a.nii.gz")
    np.savez("masks/a.npz", probabilities=mask)
    (tmp_path / "masks" / "dataset.json").write_text("{}")
    assert (read_prediction(create_reader("masks", "ct"), tmp_path / "a_0000.nii.gz") == mask).all()


def test_evaluate_scores_another_tools_masks(image_dataset, run_cli, tmp_path):
    options = "--data", image_dataset, "--predictions", image_dataset / "test" / "labels", "--output", "scores"
    run_cli("evaluate", "mambaulite_ph2", *options, "--set", "handlers#2#surface_tolerance=5")
    scores = json.loads((tmp_path / "scores" / "scores.json").read_text())
    assert (scores["dice"], scores["surface_dice"], scores["size_error"], scores["surface_tolerance"]) == (1, 1, 0, 5)
    assert scores["provenance"]["weights"] is None
