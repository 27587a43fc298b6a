import shutil

import pytest

from edgeseg.io.reading import read_image
from edgeseg.labels import SYNAPSE_LABELS
from tests.data.samples import AFFINE, HU, MASK, SQUARE, get_split_sizes, run_check, save_image, save_pairs
from tests.io.files import ORIENTATIONS, save_itk, save_nifti, turned


def test_the_report(tmp_path):
    save_pairs(tmp_path / "train", "abc")
    save_pairs(tmp_path / "val", "d")
    save_image(tmp_path / "train/labels/a.png", SQUARE * 0)
    assert str(run_check(tmp_path, labels={"lesion": 1, "hair": 2})).splitlines() == [
        f"Dataset: {tmp_path}",
        "Layout: images and labels",
        "Split          train  val  test",
        "Cases              3    1     0",
        "  with lesion      2    1     0",
        "  with hair        0    0     0",
        "Note: No training case holds hair, so a model cannot learn that here.",
        "No problems found.",
    ]


def test_every_problem_is_reported_at_once(tmp_path):
    train = tmp_path / "train"
    save_pairs(train, "abcdefgh")
    save_pairs(tmp_path / "test", "t")
    (train / "labels/a.png").unlink()
    (train / "images/b.png").unlink()
    (train / "images/c.png").write_bytes(b"")
    save_image(train / "labels/d.png", SQUARE[1:])
    save_image(train / "labels/e.png", SQUARE * 9)
    save_image(train / "images/f.jpg")
    save_image(tmp_path / "test/images/t.png", read_image(train / "images/g.png", "picture").pixels)
    report = run_check(tmp_path, labels={"a": 1, "b": 2})
    causes = dict(zip("abcdefg", ["no mask", "no image", "empty", "size", "id 9", "share", "two splits"], strict=True))
    assert len(report.problems) == len(causes)
    for name, cause in causes.items():
        assert any(f"{name}.png" in problem and cause in problem for problem in report.problems)
    assert str(report).endswith("7 problems found.")


def test_one_volume_in_another_format_and_axis_order_is_a_duplicate(tmp_path):
    for split in ("train", "test"):
        save_nifti(tmp_path / split / f"labels/{split}.nii", MASK, AFFINE)
        (tmp_path / split / "images").mkdir()
    save_nifti(tmp_path / "train/images/train.nii", HU, AFFINE)
    save_itk(tmp_path / "test/images/test.mha", *turned(HU.astype("f4"), AFFINE, ORIENTATIONS[21]))
    (problem,) = run_check(tmp_path, "ct", SYNAPSE_LABELS).problems
    assert "same image in two splits" in problem


def test_a_copy_that_our_own_split_would_leak_is_dropped(tmp_path):
    save_pairs(tmp_path, "abcd")
    splits = run_check(tmp_path).splits
    shutil.copy(splits["val"][0]["image"], splits["train"][0]["image"])
    report = run_check(tmp_path)
    assert (report.splits["train"], report.problems) == (splits["train"][1:], [])
    assert "Dropped" in report.notes[0]


def test_copies_of_one_image_count_as_one_patient(tmp_path):
    save_pairs(tmp_path, "abc")
    for name in "bc":
        shutil.copy(tmp_path / "images/a.png", tmp_path / f"images/{name}.png")
    report = run_check(tmp_path)
    assert (get_split_sizes(report.splits), report.problems) == ({"train": 1, "val": 1, "test": 0}, [])
    assert "uses the training cases" in report.notes[-1]


def test_the_content_hash_follows_content_and_split_but_not_location_or_encoding(tmp_path):
    save_pairs(tmp_path / "here", "abcdefgh")
    first = run_check(tmp_path / "here").content_hash
    directory = (tmp_path / "here").rename(tmp_path / "there")
    save_image(directory / "labels/a.png", SQUARE * 255)
    assert run_check(directory).content_hash == first
    seen = {first, run_check(directory, seed=2).content_hash}
    for name in ("images/a.png", "labels/a.png"):
        pixels = read_image(directory / name, "picture").pixels
        pixels[-1, -1] ^= 255
        save_image(directory / name, pixels)
        seen.add(run_check(directory).content_hash)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("isic2017", (1993, 148, 600)),  # Three of its 2,744 images show a lesion that a held-out split has.
        ("isic_full_size", (3, 1, 0)),
        ("monuseg", (24, 6, 14)),
        ("monuseg_official", (0, 0, 1)),
        ("ct", (1, 1, 0)),
    ],
)
def test_real_datasets_pass(shared_directory, name, expected):
    report = run_check(shared_directory / "data" / name, *(("ct", SYNAPSE_LABELS) if name == "ct" else ()))
    assert (tuple(get_split_sizes(report.splits).values()), report.problems) == (expected, [])
    assert all(counts == get_split_sizes(report.splits) for counts in report.label_counts.values())
