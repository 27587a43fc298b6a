import numpy as np
import pytest
import tifffile
from PIL import Image

from edgeseg.errors import InputError
from edgeseg.io.paths import get_stem, list_image_files, list_inputs
from edgeseg.io.reading import read_image
from edgeseg.utils.text import normalize_name


def create_files(root, *names, content=b"x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return [root / name for name in names]


def list_relative_inputs(root, paths, kind):
    return {path.relative_to(root).as_posix(): name for path, name in list_inputs(paths, kind).items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.b.NII.GZ", "a.b"),
        ("case1.npy.h5", "case1"),
        ("a.seg.nrrd", "a"),
        ("CT.1.2.840", "CT.1.2.840"),
        ("é #1.JPG", "é #1"),
    ],
)
def test_stem(name, expected):
    assert get_stem(name) == expected


def test_directory_of_images(tmp_path):
    create_files(tmp_path, "A 1,$@.JPG", "b.png", "b_segmentation.png", "b_superpixels.png", "lone_mask.png", "._b.png")
    create_files(tmp_path, "LICENSE.txt", "scan.nii.gz", "__MACOSX/c.png", "labels/b.png")
    assert list_relative_inputs(tmp_path, [tmp_path, tmp_path / "b.png"], "picture") == {
        "A 1,$@.JPG": "A 1,$@_seg.png",
        "b.png": "b_seg.png",
        "lone_mask.png": "lone_mask_seg.png",
    }


def test_volumes_and_dicom_directories(tmp_path, monkeypatch):
    create_files(tmp_path, "a.nii.gz", "a_seg.nii.gz", "b.mhd", "b.raw", "s.seg.nrrd", "README", "1.2.3/labels.nii.gz")
    create_files(
        tmp_path, "1.2.3/IM0", "1.2.3/IM1", "p/study/ct/x.1", "p/DICOMDIR", "__MACOSX/IM0", content=bytes(128) + b"DICM"
    )
    assert list_relative_inputs(tmp_path, [tmp_path], "ct") == {
        "a.nii.gz": "a_seg.nii.gz",
        "b.mhd": "b_seg.nii.gz",
        "1.2.3": "1.2.3_seg.nii.gz",
        "p/study/ct": "ct_seg.nii.gz",
    }
    monkeypatch.chdir(tmp_path / "1.2.3")
    assert list(list_inputs(["."], "ct").values()) == ["1.2.3_seg.nii.gz"]


def test_colliding_stems_are_qualified(tmp_path):
    paths = create_files(tmp_path, "x/a.jpg", "x/a.png", "x/b.png", "y/B.png", "x/c.png")
    assert list(list_inputs(paths, "picture").values()) == [
        f"{n}_seg.png" for n in ("a_jpg", "a_png", "x_b", "y_B", "c")
    ]


@pytest.mark.parametrize("seed", range(20))
def test_output_names_are_unique(tmp_path, seed):
    random = np.random.default_rng(seed)
    parts = (["x/", "y/", "p/q/x/", "r/q/x/"], ["a", "A", "a_1", "a_png", "x_a", "\xe9", "e\u0301"], [".png", ".jpg"])
    paths = create_files(tmp_path, *{"".join(random.choice(options) for options in parts): None for _ in range(25)})
    names = list_inputs(paths, "picture")
    assert list(names) == paths
    assert len({normalize_name(name) for name in names.values()}) == len(paths)


def test_missing_or_empty_inputs_are_refused(tmp_path):
    with pytest.raises(InputError, match="absent: there is no such file"):
        list_inputs([tmp_path / "absent"], "ct")
    with pytest.raises(InputError, match="found no NIfTI"):
        list_inputs([tmp_path], "ct")
    with pytest.raises(InputError, match="No input"):
        list_inputs([], "ct")
    create_files(tmp_path, "a.png")
    with pytest.raises(InputError, match="need a 2D bundle"):
        list_inputs([tmp_path], "ct")


def test_directory_of_predicted_dicom_masks_is_not_a_series(tmp_path):
    for name in ("series/1.dcm", "out/series_seg.dcm"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert list_inputs([tmp_path], "ct") == {tmp_path / "series": "series_seg.nii.gz"}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("picture", f"a.{extension}") for extension in ("HEIC", "mrxs", "gif", "jp2", "avif", "czi", "cr2", "raw")]
    + [("ct", f"a.{extension}") for extension in ("hdr", "img", "mgz", "mnc", "npy", "raw", "nii.bz2")],
)
def test_unsupported_formats_are_listed_and_fail(tmp_path, kind, name):
    supported, unsupported, _ = create_files(tmp_path, "a.png" if kind == "picture" else "a.nii", name, "notes.txt")
    assert set(list_image_files(tmp_path, kind)) == {supported, unsupported}
    assert list_inputs([tmp_path], kind)[supported].startswith("a_seg.")
    assert get_stem(unsupported) == "a"
    with pytest.raises(InputError, match=f"{name}: the format {name[1:].lower()} is not supported"):
        read_image(unsupported, kind)


def test_tiff_stack_fails_as_a_volume(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((5, 6, 7), np.int16))
    tifffile.imwrite(tmp_path / "screenshot.tif", np.zeros((6, 7), np.uint8))
    (path,) = list_inputs([tmp_path], "ct")
    with pytest.raises(InputError, match=r"stack.tif: a TIFF stack has no orientation"):
        read_image(path, "ct")


def test_images_are_found_under_rare_or_missing_extensions(tmp_path):
    for name, image_format in (("a.jfif", "JPEG"), ("b.webp", "WEBP"), ("c", "JPEG"), ("d_seg.png", "PNG")):
        Image.new("RGB", (3, 2)).save(tmp_path / name, image_format)
    create_files(tmp_path, "LICENSE")
    assert [read_image(path, "picture").shape for path in list_inputs([tmp_path], "picture")] == [(2, 3)] * 4


@pytest.mark.parametrize(("kind", "extensions"), [("picture", ("jpg", "png")), ("ct", ("mha", "nii"))])
def test_earlier_outputs_are_not_inputs(tmp_path, kind, extensions):
    create_files(tmp_path, *(f"a.{extension}" for extension in extensions))
    inputs = list_inputs([tmp_path], kind)
    create_files(tmp_path, "previews/a_preview.png", ".temporary.png", "measurements.csv", "b_seg.nrrd", "b_seg.dcm")
    for name in [*inputs.values(), "moved_seg.png", "moved_seg.nii.gz"]:
        Image.new("L", (3, 2)).save(tmp_path / name, "PNG")
    assert list_inputs([tmp_path], kind) == inputs
    assert list_image_files(tmp_path, kind) == list(inputs)
