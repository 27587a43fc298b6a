import errno
import shutil
import tempfile
from functools import partial
from unittest.mock import Mock

import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import DataElement, encaps, uid

from edgeseg.errors import InputError
from edgeseg.io.masks import read_mask
from edgeseg.io.reading import read_image
from edgeseg.io.writers import write_mask
from edgeseg.labels import SYNAPSE_LABELS
from tests.io.files import (
    LPS,
    ORIENTATIONS,
    axial,
    build_dataset,
    compress,
    dicom_slices,
    multi_frame,
    phantom,
    save_dicom,
    save_series,
    turned,
)

HU, MASK, AFFINE = phantom()
RESCALES = [(1, -1100), (0.5, -1200), (1, -2000), (0.25, -1100), (1, -1101), (0.5, -1500)]


def assert_is_phantom(volume):
    np.testing.assert_array_equal(volume.read_axial_slices(), axial(HU))
    np.testing.assert_allclose(volume.axial_spacing, (8, 4, 5))


@pytest.mark.parametrize("orientation", ORIENTATIONS[::5])
def test_any_patient_position_gives_the_grid_that_itk_gives(tmp_path, orientation):
    save_series(tmp_path, dicom_slices(*turned(HU, AFFINE, orientation)))
    volume = read_image(tmp_path, "ct")
    assert_is_phantom(volume)
    assert volume.pixels.dtype == np.uint16
    itk = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    np.testing.assert_array_equal(volume.pixels - 1100.0, SimpleITK.GetArrayFromImage(itk).T)
    np.testing.assert_allclose((LPS @ volume.affine @ [1, 2, 3, 1])[:3], itk.TransformIndexToPhysicalPoint((1, 2, 3)))


@pytest.mark.parametrize("frames", ["single", "multi"])
@pytest.mark.parametrize("stored", ["u2", "i2"])
@pytest.mark.parametrize(
    "encoding",
    ["ImplicitVRLittleEndian", "ExplicitVRBigEndian", "DeflatedExplicitVRLittleEndian", "JPEG", "JPEG2000", "RLE"],
)
def test_encodings_with_a_rescale_on_each_slice(tmp_path, encoding, stored, frames):
    rescales = [(slope, intercept if stored == "u2" else intercept + 1100) for slope, intercept in RESCALES]
    slices = dicom_slices(HU, AFFINE, rescales=rescales, stored=(">" if "Big" in encoding else "<") + stored)
    for index, dataset in enumerate(slices if frames == "single" else [multi_frame(slices[3:] + slices[:3])]):
        path = tmp_path / f"é {index}.DCM"
        if encoding == "RLE":
            save_dicom(path, dataset)
            dataset.compress(syntax := uid.RLELossless, encoding_plugin="pydicom")
        else:
            syntax = compress(dataset, encoding, tmp_path) if "JPEG" in encoding else getattr(uid, encoding)
        save_dicom(path, dataset, syntax)
    assert_is_phantom(read_image(tmp_path if frames == "single" else path, "ct"))


def test_twelve_signed_bits_under_an_overlay(tmp_path):
    slices = dicom_slices(HU, AFFINE, rescales=[(1, 0)] * 6, stored=np.int16)
    for dataset in slices:
        dataset.BitsStored, dataset.HighBit = 12, 11
        dataset.PixelData = (np.frombuffer(dataset.PixelData, np.uint16) & 0xFFF | 0x4000).tobytes()
    save_series(tmp_path, slices)
    assert_is_phantom(read_image(tmp_path, "ct"))


def test_files_without_a_preamble(tmp_path):
    for path in save_series(tmp_path, dicom_slices(HU, AFFINE), uid.ImplicitVRLittleEndian):
        content = path.read_bytes()
        path.write_bytes(content[144 + int.from_bytes(content[140:144], "little") :])
    assert_is_phantom(read_image(tmp_path, "ct"))


def test_one_slice(tmp_path):
    (path,) = save_series(tmp_path, dicom_slices(HU[:, :, :1], AFFINE))
    for volume in (read_image(tmp_path, "ct"), read_image(path, "ct")):
        np.testing.assert_array_equal(volume.read_axial_slices(), axial(HU)[:1])
        assert volume.spacing == (4, 5, 3)


def test_a_tilted_gantry_is_a_sheared_affine(tmp_path):
    affine = AFFINE.copy()
    affine[1:3, 1] = 5 * np.cos(0.4), 5 * np.sin(0.4)
    save_series(tmp_path, dicom_slices(HU, affine))
    volume = read_image(tmp_path, "ct")
    np.testing.assert_array_equal(volume.read_axial_slices(), axial(HU))
    write_mask(tmp_path / "mask.nii.gz", MASK, volume, SYNAPSE_LABELS)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii.gz").affine, affine, atol=1e-4)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", volume, SYNAPSE_LABELS), MASK)
    assert nibabel.load(tmp_path / "mask.nii.gz").header["qform_code"] == 0
    with pytest.raises(RuntimeError, match="orthonormal"):
        SimpleITK.ReadImage(str(tmp_path / "mask.nii.gz"))
    nrrd = SimpleITK.ReadImage(str(tmp_path / "mask.nrrd"))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(nrrd).T, MASK)
    for index in ((0, 0, 0), (63, 0, 5), (63, 55, 5)):
        np.testing.assert_allclose(
            nrrd.TransformIndexToPhysicalPoint(index), (LPS @ affine @ [*index, 1])[:3], atol=1e-3
        )


def test_gaps_uneven_by_rounding(tmp_path):
    save_series(tmp_path, dicom_slices(HU, np.diag([1, 1, 0.625, 1]), decimal_places=1))
    assert read_image(tmp_path, "ct").spacing == pytest.approx((1, 1, 0.625), abs=0.01)


def test_stray_files_copies_and_a_nested_directories(tmp_path):
    directory = tmp_path / "DICOM" / "1.2.3"
    paths = save_series(directory, dicom_slices(HU, AFFINE))
    shutil.copy(paths[2], directory / "copy")
    for name in ("README", "viewer.exe", "._IM0", "DICOMDIR", "preview.png"):
        (directory / name).write_bytes(b"stray " * 40)
    save_dicom(directory / "report", build_dataset(SOPClassUID=uid.BasicTextSRStorage, Modality="SR"))
    scout, screenshot = dicom_slices(HU[:9], AFFINE)[0], dicom_slices(HU[:9], AFFINE, series=9)[0]
    scout.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    del screenshot.ImagePositionPatient
    save_series(directory, [scout, screenshot], prefix="other")
    assert_is_phantom(read_image(directory, "ct"))
    assert_is_phantom(read_image(tmp_path, "ct"))


def test_several_series_are_listed_and_can_be_chosen(tmp_path):
    save_series(tmp_path, dicom_slices(HU, AFFINE, series=2))
    save_series(tmp_path, dicom_slices(HU[:, :, :4], AFFINE, series=7), prefix="other")
    with pytest.raises(InputError, match=r"several series.*number 2 .*phase 2.*6 slices.*number 7 .*UID 1.2.3.7"):
        read_image(tmp_path, "ct")
    assert_is_phantom(read_image(tmp_path, "ct", series=2))
    assert read_image(tmp_path, "ct", series="1.2.3.7").shape == (64, 56, 4)
    with pytest.raises(InputError, match=r"no series 3.*number 2"):
        read_image(tmp_path, "ct", series="3")


@pytest.mark.parametrize("kept", [[0, 1, 3], [0, 2, 3, 4, 5], [0, 1, 2, 3, 5]])
@pytest.mark.parametrize("gap", [0.3, 5])
def test_a_missing_slice(tmp_path, kept, gap):
    slices = dicom_slices(HU, np.diag([1, 1, gap, 1]))
    save_series(tmp_path, [slices[index] for index in kept])
    with pytest.raises(
        InputError, match=rf"slice is missing.*IM\d and IM\d are {2 * gap:g} mm apart, and others {gap}"
    ):
        read_image(tmp_path, "ct")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"Modality": "MR"}, "modality is MR"),
        ({"RescaleIntercept": 0}, "rescale intercept"),
        ({"ImageOrientationPatient": None}, "no geometry"),
        ({"PixelSpacing": [0, 0]}, "no geometry"),
        ({"ImagePositionPatient": [0, 0, 0]}, "same position"),
        ({"Rows": 60000, "Columns": 60000}, "over the limit"),
        ({"NumberOfFrames": 2}, "frames have no geometry"),
        ({"Modality": "SEG"}, "no CT slices"),
    ],
)
def test_refusals(tmp_path, change, cause):
    slices = dicom_slices(HU, AFFINE)
    for dataset in slices:
        dataset.update(change)
    save_series(tmp_path / "series", slices)
    with pytest.raises(InputError, match=f"series.*{cause}"):
        read_image(tmp_path / "series", "ct")


def test_phases_in_one_file_and_slices_of_another_size(tmp_path):
    with pytest.raises(InputError, match="4D"):
        read_image(save_dicom(tmp_path / "4d.dcm", multi_frame(dicom_slices(HU, AFFINE) * 2)), "ct")
    save_series(tmp_path / "mixed", dicom_slices(HU, AFFINE)[:3] + dicom_slices(HU[:50], AFFINE)[3:])
    with pytest.raises(InputError, match="differ in size"):
        read_image(tmp_path / "mixed", "ct")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("codec", [None, "JPEG", "JPEG2000"])
@pytest.mark.parametrize("kept", [0, 60, 140, 200, 400, 2000, -30])
def test_a_truncated_last_slice_is_not_taken_for_a_stray_file(tmp_path, codec, kept):
    slices = dicom_slices(HU, AFFINE)
    save_series(tmp_path, slices[:-1])
    syntax = compress(slices[-1], codec, tmp_path) if codec else uid.ExplicitVRLittleEndian
    path = save_dicom(tmp_path / "last.dcm", slices[-1], syntax)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"last.dcm: the file is (truncated|empty)"):
        read_image(tmp_path, "ct")


def test_a_real_jpeg_2000_series_and_its_label_in_another_axis_order(shared_directory):
    directory = shared_directory / "data/ct_dicom"
    volume = read_image(directory / "series", "ct")
    itk = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory / "series")))
    np.testing.assert_array_equal(volume.pixels * volume.slope + volume.intercept, SimpleITK.GetArrayFromImage(itk).T)
    assert volume.spacing == pytest.approx((0.9766, 0.9766, 2), abs=1e-3)
    mask = volume.axial(read_mask(directory / "labels.nii.gz", volume, SYNAPSE_LABELS))
    assert volume.read_axial_slices()[mask == SYNAPSE_LABELS["aorta"]].mean() > 150
    assert (
        np.nonzero(mask == SYNAPSE_LABELS["liver"])[1].mean()
        < 256
        < np.nonzero(mask == SYNAPSE_LABELS["spleen"])[1].mean()
    )


def save_modified_series(directory, **attributes):
    """Save the phantom with these attributes on each slice. A function gives the value from the slice's index."""
    slices = dicom_slices(HU, AFFINE)
    for index, dataset in enumerate(slices):
        dataset.update({key: value(index) if callable(value) else value for key, value in attributes.items()})
    save_series(directory, slices)
    return directory


@pytest.mark.parametrize(
    ("dtype", "intercept", "vr", "value", "limit", "stored_values"),
    [
        ("u2", -1100, "US", 4095, None, [4095]),
        ("u2", -1100, "US", 4000, 4095, [4000, 4050, 4095]),
        ("i2", -1100, "SS", 32767, 32000, [32000, 32767]),
        ("i2", 0, "SS", 0, None, [0]),
        ("i2", 0, "US", 65536 - 500, None, [-500]),
    ],
)
def test_padding_becomes_air(tmp_path, dtype, intercept, vr, value, limit, stored_values):
    values, expected = HU.astype(int), HU.astype(int)
    values[:2, :3] = values[-2:, -3:] = np.resize(stored_values, (2, 3, 6)) + intercept
    expected[:2, :3] = expected[-2:, -3:] = -1000
    values[30, 30] = expected[30, 30] = stored_values[0] + intercept  # Tissue or metal with the padding's value.
    slices = dicom_slices(values, AFFINE, rescales=[(1, intercept)] * 6, stored=dtype)
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", vr, value)
        if limit:
            dataset.add_new("PixelPaddingRangeLimit", vr, limit)
    save_series(tmp_path, slices)
    np.testing.assert_array_equal(read_image(tmp_path, "ct").read_axial_slices(), axial(expected))


@pytest.mark.parametrize(
    ("term", "rescale_type"),
    [
        ("MAT_SPECIFIC", "MGML"),
        ("IODINE", "HU"),
        ("GSI MD", "US"),
        ("EFF_ATOMIC_NUM", ""),
        ("ELECTRON_DENSITY", "US"),
        ("AXIAL", "Z_EFF"),
        ("AXIAL", "100ug/cm3"),
        ("AXIAL", "HU_MOD"),
    ],
)
def test_derived_maps_are_rejected(tmp_path, term, rescale_type):
    save_modified_series(tmp_path, ImageType=["DERIVED", "PRIMARY", "AXIAL", term], RescaleType=rescale_type)
    with pytest.raises(InputError, match=rf"not in Hounsfield units.*{term}"):
        read_image(tmp_path, "ct")


def test_a_map_in_an_enhanced_file_is_rejected(tmp_path):
    dataset = multi_frame(dicom_slices(HU, AFFINE))
    for group in dataset.PerFrameFunctionalGroupsSequence:
        group.PixelValueTransformationSequence[0].RescaleType = "MGML"
    with pytest.raises(InputError, match="MGML"):
        read_image(save_dicom(tmp_path / "map.dcm", dataset), "ct")


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"], "RescaleType": "HU"},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_REMOVED"], "RescaleType": "HU_MOD"},
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"], "RescaleType": "US"},
        {"RescaleType": "Houndsfield Unit"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"AcquisitionNumber": lambda index: index},
        {"AcquisitionNumber": lambda index: 9 - index // 2},
        {"AcquisitionNumber": lambda index: [1, 1, 2, 1, 1, 2][index]},
        {"AcquisitionTime": lambda index: f"1200{index * 9:02}.5"},
    ],
)
def test_ordinary_series_are_accepted(tmp_path, attributes):
    assert_is_phantom(read_image(save_modified_series(tmp_path, **attributes), "ct"))


@pytest.mark.parametrize(
    "attributes",
    [{"AcquisitionNumber": lambda index: index % 2}, {"AcquisitionTime": lambda index: f"120{index % 2}0{index // 2}"}],
)
def test_interleaved_acquisitions_are_rejected(tmp_path, attributes):
    with pytest.raises(InputError, match="two acquisitions that overlap"):
        read_image(save_modified_series(tmp_path, **attributes), "ct")


@pytest.mark.parametrize("instance_uid", ["1.2.3.1.3", "1.2.99"])
def test_a_repeated_slice_is_dropped_only_if_its_values_are_equal(tmp_path, instance_uid):
    save_series(tmp_path, dicom_slices(HU, AFFINE))
    repeated = dicom_slices(HU, AFFINE, rescales=[(1, -1200)] * 6)[2]
    repeated.SOPInstanceUID = instance_uid
    save_dicom(tmp_path / "repeated", repeated)
    assert_is_phantom(read_image(tmp_path, "ct"))
    repeated.RescaleIntercept = -1190
    save_dicom(tmp_path / "repeated", repeated)
    with pytest.raises(InputError, match="same position"):
        read_image(tmp_path, "ct")


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImagePositionPatient": None},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
    ],
)
def test_a_greyscale_screenshot_in_the_series_is_skipped(tmp_path, attributes):
    save_series(tmp_path, dicom_slices(HU, AFFINE))
    screenshot = dicom_slices(HU[:9], AFFINE)[0]
    screenshot.update(attributes)
    save_dicom(tmp_path / "A", screenshot)
    assert_is_phantom(read_image(tmp_path, "ct"))


@pytest.mark.parametrize(("slices_per_series", "cause"), [(1, "its own SeriesInstanceUID"), (2, "and 24 more")])
def test_the_error_for_many_series_is_short(tmp_path, slices_per_series, cause):
    slices = dicom_slices(np.tile(HU[::8, ::8], 10), AFFINE)
    for index, dataset in enumerate(slices):
        dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[str(index // slices_per_series)])
    save_series(tmp_path, slices)
    with pytest.raises(InputError, match=cause) as caught:
        read_image(tmp_path, "ct")
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_decoding_needs_no_temporary_directory(tmp_path, monkeypatch, syntax):
    encode = imagecodecs.jpegls_encode if syntax == uid.JPEGLSLossless else partial(imagecodecs.jpeg2k_encode, level=0)
    slices = dicom_slices(HU, AFFINE)
    for dataset in slices:
        frame = encode(np.frombuffer(dataset.PixelData, np.uint16).reshape(dataset.Rows, dataset.Columns))
        dataset.add(DataElement("PixelData", "OB", encaps.encapsulate([bytes(frame)]), is_undefined_length=True))
    save_series(tmp_path, slices, syntax)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_is_phantom(read_image(tmp_path, "ct"))


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (OSError(errno.ENOSPC, "No space", "/scratch/a"), InputError, "/scratch/a: No space left on device"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), MemoryError, "not enough memory"),
        (RuntimeError("Failed to allocate memory for image."), MemoryError, "not enough memory"),
        (MemoryError("8 GiB"), MemoryError, "8 GiB"),
    ],
)
def test_a_system_failure_is_not_reported_as_a_damaged_file(tmp_path, monkeypatch, error, expected_type, message):
    save_modified_series(tmp_path)
    monkeypatch.setattr("pydicom.dcmread", Mock(side_effect=error))
    with pytest.raises(expected_type, match=message) as caught:
        read_image(tmp_path, "ct")
    assert "damaged" not in str(caught.value)
