import os
import shutil

import pytest

from edgeseg.data import inspection
from edgeseg.data.cases import compute_case_content_hash
from tests.data.samples import AFFINE, HU, MASK, SQUARE, run_check, save_image, save_pairs
from tests.io.files import dicom_slices, save_itk, save_nifti, save_series


@pytest.fixture
def decoded_names(monkeypatch, tmp_path):
    names, read_case = [], inspection.read_case
    monkeypatch.setenv("EDGESEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        inspection, "read_case", lambda case, *rest: names.append(case["name"]) or read_case(case, *rest)
    )
    return names


def test_only_changed_cases_are_decoded_again(tmp_path, decoded_names):
    save_pairs(tmp_path / "data", ["anna", "ben"])
    first = run_check(tmp_path / "data")
    directory = (tmp_path / "data").rename(tmp_path / "moved")
    assert (run_check(directory).contents, len(decoded_names)) == (first.contents, 2)
    save_image(directory / "labels/ben.png", SQUARE[::-1, ::-1])
    assert run_check(directory).content_hash != first.content_hash
    assert decoded_names[2:] == ["ben"]
    run_check(directory, labels={"a": 1, "b": 2})
    assert len(decoded_names) == 5


def test_the_cache_is_private_bounded_and_recovers_from_damage(tmp_path, decoded_names, monkeypatch):
    monkeypatch.setattr(inspection, "MAX_CACHE_ENTRIES", 2)
    save_pairs(tmp_path / "data", ["anna_1", "anna_2", "anna_3"])
    expected = run_check(tmp_path / "data").contents
    entries = list((tmp_path / "cache/inspections").iterdir())
    assert len(entries) == 2
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in [*entries, entries[0].parent])
    for path in entries:
        assert "anna" not in path.read_text()
        path.write_text("{")
    assert run_check(tmp_path / "data").contents == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert run_check(tmp_path / "data").contents == expected


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr", "series"])
def test_the_content_hash_covers_every_file(tmp_path, name):
    if name == "series":
        save_series(tmp_path / name / "1", dicom_slices(HU, AFFINE))
    else:
        save_itk(tmp_path / name, HU, AFFINE, compress=False)
    mask = save_nifti(tmp_path / "masks/liver.nii", MASK, AFFINE)
    case = {"image": str(tmp_path / name), "label": str(mask.parent)}
    hashes = [compute_case_content_hash(case | keys) for keys in ({}, {"label_ids": {"a": 1}}, {"annotated": ["a"]})]
    mask.rename(mask.with_name("spleen.nii"))
    hashes.append(compute_case_content_hash(case))
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes() + b"\n")
        hashes.append(compute_case_content_hash(case))
    assert len(set(hashes)) == len(hashes)
