import json
import shutil

import h5py
import numpy as np
import pytest

from edgeseg.data.cases import read_case
from edgeseg.data.checks import check_dataset
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.data.splits import get_split_names, split_dataset
from edgeseg.errors import InputError
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import AFFINE, HU, LESION, MASK, SQUARE, get_split_sizes, save_image, save_pairs, save_volume
from tests.io.files import axial, dicom_slices, save_nifti, save_series


def load_dataset(directory, kind, layout):
    """The dataset and its splits, after checking that every case gives the one mask that all were made with."""
    dataset = find_dataset(directory, kind)
    assert (dataset.layout, dataset.problems) == (layout, [])
    assert json.loads(json.dumps(dataset.cases)) == dataset.cases
    assert len({case["name"] for case in dataset.cases}) == len(dataset.cases)
    for case in dataset.cases:
        image, mask = read_case(case, kind, SYNAPSE_LABELS if kind == "ct" else LESION)
        np.testing.assert_array_equal(
            image.axial(mask) if kind == "ct" else mask, axial(MASK) if kind == "ct" else SQUARE
        )
    return dataset, split_dataset(dataset)


def test_own_images_with_awkward_names(tmp_path):
    pairs = {"A.1, b.JPG": "a.1, B_mask.PNG", "#$@.bmp": "#$@_Segmentation.tif", "Zo\xeb.png": "Zoe\u0308_seg.png"}
    for image, mask in (pairs | {"x_mask.png": "x_mask.png"}).items():
        save_image(tmp_path / "Images" / image)
        save_image(tmp_path / "Labels" / mask, SQUARE * 255)
    for stray in ("Images/._A.png", "Images/Thumbs.db", "Labels/.DS_Store", "Labels/notes.txt"):
        (tmp_path / stray).write_text("stray")
    save_image(tmp_path / "Labels/__MACOSX/a.png")
    dataset, splits = load_dataset(tmp_path, "picture", "images and labels")
    assert get_split_sizes(splits) == {"train": 3, "val": 1, "test": 0}
    bare = {key: dataset.cases[0][key] for key in ("image", "label")}
    np.testing.assert_array_equal(read_case(bare, "picture", LESION)[1], SQUARE)


def test_own_splits_whose_files_share_names(tmp_path):
    for directory, stems in {"train": "12", "Validation": "3", "test": "1", "testB": "4"}.items():
        save_pairs(tmp_path / directory, stems)
    dataset, splits = load_dataset(tmp_path, "picture", "images and labels")
    assert get_split_names(splits) == {"train": ["train_1", "2"], "val": ["3"], "test": ["test_1"]}
    assert "testB" in dataset.notes[0]
    shutil.rmtree(tmp_path / "test/labels")
    assert "Skipped 1 unlabelled image " in load_dataset(tmp_path, "picture", "images and labels")[0].notes[0]


def test_own_dicom_directories_and_a_file_for_each_organ(tmp_path):
    save_series(tmp_path / "images/1.2.3/series", dicom_slices(HU, AFFINE))
    for name, value in SYNAPSE_LABELS.items():
        save_nifti(tmp_path / f"labels/1.2.3/{name}.nii.gz", np.uint8(value == MASK), AFFINE)
    _, splits = load_dataset(tmp_path, "ct", "images and labels")
    assert get_split_names(splits)["train"] == ["1.2.3"]


def test_monai_label_studies(tmp_path):
    for name in "abc":
        save_volume(tmp_path / f"{name}.nii.gz")
    save_nifti(tmp_path / "labels/final/a.nii.gz", MASK, AFFINE)
    save_nifti(tmp_path / "labels/original/b.nii.gz", MASK, AFFINE)
    dataset, splits = load_dataset(tmp_path, "ct", "MONAI Label studies")
    assert get_split_names(splits)["train"] == ["a"]
    assert "Skipped 2 unlabelled" in dataset.notes[0]


def write_decathlon(directory, labels, encoding="utf-8", mask=MASK):
    for name in ("a", "é"):
        save_volume(directory / f"imagesTr/{name}_0000.nii.gz")
        save_nifti(directory / f"labelsTr/{name}.nii.gz", mask, AFFINE)
    save_volume(directory / "imagesTs/t_0000.nii.gz")
    training = [
        {"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz", "patient": 7},
        {"image": [".\\imagesTr\\é_0000.nii.gz"], "label": ".\\labelsTr\\é.nii.gz"},
    ]
    content = {"labels": labels, "training": training, "test": ["./imagesTs/t.nii.gz"]}
    (directory / "dataset.json").write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding, newline="\r\n")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", {"0": "background"} | {str(value): name for name, value in reversed(SYNAPSE_LABELS.items())}),
        ("utf-8-sig", {"background": 0} | SYNAPSE_LABELS),
        ("utf-16", {name: str(value) for name, value in SYNAPSE_LABELS.items()}),
        ("utf-8", ["Background", *SYNAPSE_LABELS]),
    ],
)
def test_decathlon_also_as_saved_on_windows(tmp_path, encoding, labels):
    write_decathlon(tmp_path, labels, encoding)
    dataset, _ = load_dataset(tmp_path, "ct", "Decathlon")
    assert list(dataset.labels.items()) == list(SYNAPSE_LABELS.items())
    assert [case["patient"] for case in dataset.cases] == ["7", "é_0000"]
    assert "Skipped 1 unlabelled" in dataset.notes[0]


def test_nnunet_without_a_list_of_cases(tmp_path):
    write_decathlon(tmp_path, {})
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": SYNAPSE_LABELS, "numTraining": 2}))
    dataset, _ = load_dataset(tmp_path / "dataset.json", "ct", "nnU-Net")
    assert (get_split_names(dataset.splits), dataset.labels) == ({"train": ["a", "é"]}, SYNAPSE_LABELS)


def test_a_datasets_own_names_decide_the_ids(tmp_path):
    write_decathlon(tmp_path, {"Spleen": 1, "liver": 2}, mask=np.uint8((MASK == 7) + (MASK == 5) * 2))
    case = find_dataset(tmp_path, "ct").cases[0]
    for labels, spleen, liver in [
        (SYNAPSE_LABELS, 7, 5),
        ({"liver": 2}, 0, 2),
        ({"liver": 1}, 0, 1),
        ({"x": 1, "y": 2}, 1, 2),
    ]:
        np.testing.assert_array_equal(read_case(case, "ct", labels)[1], (MASK == 7) * spleen + (MASK == 5) * liver)
    with pytest.raises(InputError, match="contradict"):
        read_case(case, "ct", {"liver": 1, "tumour": 2})


def test_one_label_of_images_that_have_several(tmp_path):
    save_image(tmp_path / "images/a.png")
    save_image(tmp_path / "labels/a.png", SQUARE + 1)
    (tmp_path / "dataset.json").write_text('{"labels": {"1": "skin", "2": "lesion"}}')
    case = find_dataset(tmp_path, "picture").cases[0]
    np.testing.assert_array_equal(read_case(case, "picture", LESION)[1], SQUARE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"training": [,]}', "line 1 column"),
        (b"[]", "not a JSON object"),
        (b'{"training": 3}', "not a list"),
        ('{"name": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        (b'{"labels": {"a": 1, "b": 1}}', "one id of its own"),
        (b'{"labels": {"1": "a", "2": "a"}}', "one id of its own"),
        (b'{"labels": {"1": "a", "1": "b"}}', "twice"),
        (b'{"labels": {"a": 256}}', "1 to 255"),
        (b'{"labels": {"a": [1, 2]}}', "one id of its own"),
        (b'{"labels": {"1": null}}', "one id of its own"),
        (b'{"labels": "liver"}', "one id of its own"),
        (b'{"labels": {"1": "background", "2": "spleen"}}', "background"),
    ],
)
def test_a_bad_dataset_json(tmp_path, content, cause):
    save_pairs(tmp_path, "a")
    (tmp_path / "dataset.json").write_bytes(content)
    with pytest.raises(InputError, match=f"dataset.json: .*{cause}"):
        find_dataset(tmp_path, "picture")


def test_synapse_raw(tmp_path):
    btcv = np.uint8([0, 8, 4, 3, 2, 6, 11, 1, 7])[MASK]
    btcv[0, :5, 0] = 5, 9, 10, 12, 13
    for number in (*range(1, 11), *range(21, 41)):
        save_volume(tmp_path / f"RawData/Training/img/img{number:04}.nii.gz")
        save_nifti(tmp_path / f"RawData/Training/label/label{number:04}.nii.gz", btcv, AFFINE)
    save_volume(tmp_path / "RawData/Testing/img/img0061.nii.gz")
    dataset, splits = load_dataset(tmp_path, "ct", "Synapse (BTCV)")
    assert " ".join(name[-2:] for name in get_split_names(splits)["test"]) == "01 02 03 04 08 22 25 29 32 35 36 38"
    assert get_split_sizes(splits) == {"train": 15, "val": 3, "test": 12}
    assert "Skipped 1 unlabelled" in dataset.notes[0]
    np.testing.assert_array_equal(read_case(dataset.cases[0], "ct", {"liver": 5})[1], MASK * (MASK == 5))


def test_synapse_as_transunet_has_it(tmp_path):
    scaled, label = np.float32((np.clip(axial(HU), -125, 275) + 125) / 400), np.float32(axial(MASK))
    for name in ("train_npz", "test_vol_h5"):
        (tmp_path / name).mkdir()
    for patient, index in np.ndindex(3, 2):
        np.savez(
            tmp_path / f"train_npz/case000{patient + 5}_slice00{index}.npz", image=scaled[index], label=label[index]
        )
    with h5py.File(tmp_path / "test_vol_h5/case0001.npy.h5", "w") as file:
        file["image"], file["label"] = scaled, label
    dataset, splits = load_dataset(tmp_path, "ct", "Synapse (TransUNet)")
    assert get_split_sizes(splits) == {"train": 2, "val": 1, "test": 1}
    volume, _ = read_case(dataset.cases[0], "ct", SYNAPSE_LABELS)
    np.testing.assert_allclose(volume.read_axial_slices(), np.clip(axial(HU), -125, 275), atol=1e-4)
    np.savez(tmp_path / "train_npz/case0005_slice001.npz", image=scaled[1], label=label[1] + 3)
    with pytest.raises(InputError, match=r"case0005_slice001.npz: .*id 9, 10, 11"):
        read_case(dataset.cases[0], "ct", SYNAPSE_LABELS)


def write_isic(images, masks, numbers):
    for number in numbers:
        save_image(images / f"ISIC_{number:07}.jpg")
        save_image(masks / f"ISIC_{number:07}_segmentation.png", SQUARE * 255)
    save_image(images / f"ISIC_{number:07}_superpixels.png")
    for directory in (images, masks):
        (directory / "LICENSE.txt").write_text("licence")


def test_isic_2018(tmp_path):
    for part, numbers in {"Training": range(20), "Validation": range(20, 23), "Test": range(30, 34)}.items():
        write_isic(
            tmp_path / f"ISIC2018_Task1-2_{part}_Input", tmp_path / f"ISIC2018_Task1_{part}_GroundTruth", numbers
        )
    assert get_split_sizes(load_dataset(tmp_path, "picture", "ISIC 2018")[1]) == {
        "train": 18,
        "val": 3,
        "test": 2,
        "official_test": 4,
    }
    shutil.rmtree(tmp_path / "ISIC2018_Task1_Validation_GroundTruth")
    dataset, splits = load_dataset(tmp_path, "picture", "ISIC 2018")
    assert get_split_sizes(splits) == {"train": 15, "val": 3, "test": 2, "official_test": 4}
    assert "Skipped 3 unlabelled" in dataset.notes[0]


def test_isic_2017_unpacked_on_windows_with_a_duplicate(tmp_path):
    for part, numbers in {"Training": range(4), "Validation": range(4, 6), "Test_v2": range(6, 9)}.items():
        images, masks = f"ISIC-2017_{part}_Data", f"ISIC-2017_{part}_Part1_GroundTruth"
        write_isic(tmp_path / images / images, tmp_path / masks / masks, numbers)
    shutil.copy(next(tmp_path.rglob("ISIC_0000007.jpg")), next(tmp_path.rglob("ISIC_0000001.jpg")))
    report = check_dataset(*load_dataset(tmp_path, "picture", "ISIC 2017"), "picture", LESION)
    assert (get_split_sizes(report.splits), report.problems) == ({"train": 3, "val": 2, "test": 3}, [])
    assert "Dropped ISIC_0000001 from train: it is the same image as ISIC_0000007 in test" in str(report)


def test_ph2(tmp_path):
    for name in (f"IMD{number:03}" for number in range(20)):
        case = tmp_path / "PH2Dataset/PH2 Dataset images" / name
        save_image(case / f"{name}_Dermoscopic_Image/{name}.bmp")
        save_image(case / f"{name}_lesion/{name}_lesion.bmp", SQUARE > 0)
        save_image(case / f"{name}_roi/{name}_R1_Label4.bmp", SQUARE == 0)
    assert get_split_sizes(load_dataset(tmp_path, "picture", "PH2")[1]) == {"train": 14, "val": 3, "test": 3}


def test_glas(tmp_path):
    directory = tmp_path / "Warwick QU Dataset (Released 2016_07_08)"
    stems = [f"train_{number}" for number in range(1, 13)] + ["testA_1", "testB_1"]
    for name in stems:
        save_image(directory / f"{name}.bmp")
        save_image(directory / f"{name}_anno.bmp", SQUARE * np.arange(12, dtype=np.uint8))
    rows = (f"{name},{index // 3}, benign, adenomatous" for index, name in enumerate(stems))
    (directory / "Grade.csv").write_text("\n".join(["name,patient ID, grade (GlaS), grade", *rows]))
    _, splits = load_dataset(tmp_path, "picture", "GlaS")
    assert get_split_sizes(splits) == {"train": 9, "val": 3, "test": 2}
    assert len({case["patient"] for case in splits["val"]}) == 1


def test_monuseg(tmp_path):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in [(1.5, 2.5), (6.5, 2.5), (6.5, 6.5), (1.5, 6.5)])
    training, test = tmp_path / "MoNuSeg 2018 Training Data", tmp_path / "MoNuSegTestData"
    for index, (images, outlines) in enumerate(
        [(training / "Tissue Images", training / "Annotations")] * 3 + [(test, test)]
    ):
        save_image(images / f"TCGA-18-559{index}-01Z-00-DX1.tif")
        outlines.mkdir(exist_ok=True)
        (outlines / f"TCGA-18-559{index}-01Z-00-DX1.xml").write_text(
            f"<Annotations><Annotation><Regions><Region><Vertices>{vertices}</Vertices></Region></Regions>"
            "</Annotation></Annotations>"
        )
    assert get_split_sizes(load_dataset(tmp_path, "picture", "MoNuSeg")[1]) == {"train": 2, "val": 1, "test": 1}
    assert get_split_sizes(load_dataset(test, "picture", "MoNuSeg")[1]) == {"train": 0, "val": 0, "test": 1}


def test_directories_that_are_not_one_dataset_of_the_kind(tmp_path):
    with pytest.raises(InputError, match="absent: there is no such directory"):
        find_dataset(tmp_path / "absent", "ct")
    with pytest.raises(InputError, match="found no labelled"):
        find_dataset(tmp_path, "ct")
    save_pairs(tmp_path / "one", "a")
    with pytest.raises(InputError, match="holds 2D images, and this bundle takes CT"):
        find_dataset(tmp_path, "ct")
    save_pairs(tmp_path / "two", "a")
    with pytest.raises(InputError, match=r"several datasets.*one.*two"):
        find_dataset(tmp_path, "picture")
    save_volume(tmp_path / "ct/images/a.nii.gz")
    save_nifti(tmp_path / "ct/labels/a.nii.gz", MASK, AFFINE)
    write_decathlon(tmp_path / "listed", SYNAPSE_LABELS)
    for name in ("ct", "listed"):
        with pytest.raises(InputError, match="holds CT volumes, and this bundle takes 2D images"):
            find_dataset(tmp_path / name, "picture")
