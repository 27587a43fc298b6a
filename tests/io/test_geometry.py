from dataclasses import replace
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from edgeseg.errors import InputError
from edgeseg.io.images import compute_index_transform
from edgeseg.io.masks import read_mask
from edgeseg.io.readers.registry import read_volume
from edgeseg.io.reading import convert_array_to_image, read_image
from edgeseg.io.writers import list_mask_files, write_mask
from edgeseg.labels import SYNAPSE_LABELS
from tests.io.files import dicom_slices, phantom, save_itk, save_nifti, save_series

HU, MASK, AFFINE = phantom()
QFORM = nibabel.affines.from_matvec(np.eye(3), [30, -20, 15]) @ AFFINE


def save_with_forms(path, qform_code, sform_code, sform=AFFINE):
    image = nibabel.Nifti1Image(HU, None)
    image.set_qform(QFORM, qform_code)
    image.set_sform(sform, sform_code)
    nibabel.save(image, path)
    return path


def save_nrrd(path, space="RAS", affine=AFFINE, extra_line="content: phantom"):
    *directions, origin = (str(tuple(column)).replace(" ", "") for column in affine[:3].T.tolist())
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\n{f'space: {space}' if space else 'space dimension: 3'}\n"
        f"sizes: 64 56 6\nspace directions: {' '.join(directions)}\nspace origin: {origin}\n{extra_line}\n"
        "endian: little\nencoding: raw\n\n"
    )
    path.write_bytes(header.encode() + HU.astype("<i2").tobytes("F"))
    return path


def assert_aligned_in_itk(first_path, second_path):
    first, second = (SimpleITK.ReadImage(str(path)) for path in (first_path, second_path))
    for index in ((0, 0, 0), (63, 0, 0), (0, 55, 0), (63, 55, 5)):
        expected = first.TransformIndexToPhysicalPoint(index)
        np.testing.assert_allclose(second.TransformIndexToPhysicalPoint(index), expected, atol=1e-3)


@pytest.mark.parametrize("shear", [0, 2])
@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 2), (1, 1), (2, 4), (1, 0), (0, 2)])
def test_a_mask_repeats_both_forms_and_their_codes(tmp_path, qform_code, sform_code, shear):
    sform = AFFINE.copy()
    sform[1, 2] = shear
    path, mask_path = save_with_forms(tmp_path / "a.nii", qform_code, sform_code, sform), tmp_path / "a_seg.nii.gz"
    volume = read_image(path, "ct")
    write_mask(mask_path, MASK, volume, SYNAPSE_LABELS)
    expected, actual = nibabel.load(path).header, nibabel.load(mask_path).header
    assert (actual["qform_code"], actual["sform_code"]) == (qform_code, sform_code)
    np.testing.assert_array_equal(
        [actual.get_qform(), actual.get_sform()], [expected.get_qform(), expected.get_sform()]
    )
    assert set(list_mask_files(mask_path, volume)) == set(tmp_path.glob("a_seg*"))
    assert (tmp_path / "a_seg.nrrd").exists() == bool(shear and not qform_code)
    if qform_code or not shear:
        assert_aligned_in_itk(path, mask_path)
    for written_path in tmp_path.glob("a_seg*"):
        np.testing.assert_array_equal(read_mask(written_path, volume, SYNAPSE_LABELS), MASK)


def test_stored_forms_are_not_written_after_the_affine_changes(tmp_path):
    volume = replace(read_image(save_with_forms(tmp_path / "a.nii", 1, 2), "ct"), affine=AFFINE * [[2], [2], [2], [1]])
    write_mask(tmp_path / "mask.nii", MASK, volume, SYNAPSE_LABELS)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii").get_qform(), volume.affine)


@pytest.mark.parametrize("mask_affine", [AFFINE, QFORM])
def test_a_mask_with_either_form_maps_onto_the_volume(tmp_path, mask_affine):
    volume = read_image(save_with_forms(tmp_path / "a.nii", 1, 2), "ct")
    mask = read_volume(save_nifti(tmp_path / "mask.nii", MASK, mask_affine), "label")
    np.testing.assert_allclose(compute_index_transform(mask, volume), np.eye(4), atol=1e-5)
    np.testing.assert_allclose(compute_index_transform(volume, mask), np.eye(4), atol=1e-5)


def test_rounded_positions_of_an_oblique_series_are_not_a_shear(tmp_path):
    rotation = nibabel.affines.from_matvec(Rotation.from_rotvec([0.2, 0.1, 0]).as_matrix())
    save_series(tmp_path, dicom_slices(HU, rotation @ AFFINE, decimal_places=2))
    write_mask(tmp_path / "mask.nii", MASK, read_image(tmp_path, "ct"), SYNAPSE_LABELS)
    assert not (tmp_path / "mask.nrrd").exists()
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii").get_qform(), rotation @ AFFINE, atol=0.01)


@pytest.mark.parametrize(
    ("space", "signs"), [("RAS", (1, 1)), ("left-anterior-superior", (-1, 1)), ("Left-Posterior-Superior", (-1, -1))]
)
def test_anatomical_nrrd_spaces(tmp_path, space, signs):
    path = save_nrrd(tmp_path / "a.nrrd", space, np.diag([*signs, 1, 1]) @ AFFINE)
    np.testing.assert_allclose(read_image(path, "ct").affine, AFFINE)


@pytest.mark.parametrize("space", ["scanner-xyz", "3D-right-handed", "3D-left-handed", None])
def test_nrrd_spaces_without_left_and_right_are_rejected(tmp_path, space):
    with pytest.raises(InputError, match=r"left cannot be told from right.*RAS, LAS or LPS"):
        read_image(save_nrrd(tmp_path / "a.nrrd", space), "ct")


@pytest.mark.parametrize(("name", "unit"), [("cm", 10), ("m", 1000), ("µm", 0.001), ("Microns", 0.001), ("", 1)])
def test_nrrd_space_units(tmp_path, name, unit):
    affine = np.diag([1 / unit] * 3 + [1]) @ AFFINE
    path = save_nrrd(tmp_path / "a.nrrd", affine=affine, extra_line="space units:" + f' "{name}"' * 3)
    volume = read_image(path, "ct")
    assert volume.spacing == pytest.approx((4, 5, 8))
    write_mask(tmp_path / "mask.nii.gz", MASK, volume, SYNAPSE_LABELS)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii.gz").affine, AFFINE, atol=1e-4)
    assert_aligned_in_itk(path, list_mask_files(tmp_path / "mask.nii.gz", volume)[-1])
    for mask_path in [*tmp_path.glob("mask.*"), save_itk(tmp_path / "unitless.mha", MASK, affine)]:
        np.testing.assert_allclose(
            compute_index_transform(read_volume(mask_path, "label"), volume), np.eye(4), atol=1e-4
        )


def test_mixed_unknown_and_metaimage_units(tmp_path):
    path = save_nrrd(tmp_path / "a.nrrd", extra_line='space units: "cm" "mm" "m"')
    assert read_image(path, "ct").spacing == pytest.approx((40, 5, 8000))
    with pytest.raises(InputError, match=r"space units.*pixel"):
        read_image(save_nrrd(tmp_path / "b.nrrd", extra_line='space units: "pixel" "pixel" "pixel"'), "ct")
    path = save_itk(tmp_path / "a.mha", HU, np.diag([0.4, 0.5, 0.8, 1]), compress=False)
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize"))
    assert read_image(path, "ct").spacing == pytest.approx((4, 5, 8))


def test_label_names_are_in_the_nifti_header(tmp_path):
    labels = {"liver": 5, '<a> & "b" ]]> 病変': 2, "null\0\udce9": 200}
    write_mask(tmp_path / "mask.nii.gz", MASK, convert_array_to_image(HU, "ct", AFFINE), labels)
    image = nibabel.load(tmp_path / "mask.nii.gz")
    assert image.header.get_intent()[0] == "label"
    [extension] = image.header.extensions
    names = {int(entry.get("Key")): entry.text for entry in ElementTree.fromstring(extension.content).iter("Label")}
    assert names == {5: "liver", 2: '<a> & "b" ]]> 病変', 200: "null  "}
    np.testing.assert_array_equal(image.dataobj, MASK)
    np.testing.assert_array_equal(
        SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(tmp_path / "mask.nii.gz"))).T, MASK
    )
