import sys
from importlib.util import find_spec

import nibabel
import numpy as np
import pydicom
import pytest

from tests.io.files import LPS, dicom_slices, multi_frame, save_dicom, save_nifti, save_series, turned

needs_highdicom = pytest.mark.skipif(not find_spec("highdicom"), reason="needs the extra dicom-seg")


def predict_both_formats(run_cli, source, output_directory, ids, *options):
    """Requires the segmentation to equal the NIfTI mask in patient space, and each frame to name its source."""
    run_cli("predict", "any", source, "--output", output_directory, *options)
    run_cli("predict", "any", source, "--output", output_directory, "--format", "dicom-seg", *options)
    nifti, seg = (
        nibabel.load(output_directory / f"{source.name}_seg.nii.gz"),
        pydicom.dcmread(output_directory / f"{source.name}_seg.dcm"),
    )
    files = {file.file_meta.MediaStorageSOPInstanceUID: file for file in map(pydicom.dcmread, source.iterdir())}
    shared_group, mask = seg.SharedFunctionalGroupsSequence[0], np.zeros(nifti.shape, np.uint8)
    cosines = np.reshape(shared_group.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps = cosines[::-1] * np.reshape(shared_group.PixelMeasuresSequence[0].PixelSpacing, (2, 1))
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for frame, group in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        position = np.array(group.PlanePositionSequence[0].ImagePositionPatient)
        voxels = nibabel.affines.apply_affine(np.linalg.inv(LPS @ nifti.affine), position + np.argwhere(frame) @ steps)
        np.testing.assert_allclose(voxels, voxels.round(), atol=0.01)
        segment = (group.get("SegmentIdentificationSequence") or shared_group.SegmentIdentificationSequence)[0]
        mask[tuple(voxels.round().astype(int).T)] = ids[segment.ReferencedSegmentNumber - 1]
        reference = group.DerivationImageSequence[0].SourceImageSequence[0]
        source_frame = files[reference.ReferencedSOPInstanceUID]
        assert reference.ReferencedSOPClassUID == source_frame.file_meta.MediaStorageSOPClassUID
        if "NumberOfFrames" in source_frame:
            source_frame = source_frame.PerFrameFunctionalGroupsSequence[
                reference.ReferencedFrameNumber - 1
            ].PlanePositionSequence[0]
        np.testing.assert_allclose(source_frame.ImagePositionPatient, position, atol=1e-6)
    assert np.array_equal(mask, nifti.dataobj)
    return seg, mask


def save_by_uid(directory, datasets):
    for dataset in datasets:
        path = save_dicom(directory / dataset.SOPInstanceUID, dataset)
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        dataset.save_as(path)
    return directory


@needs_highdicom
@pytest.mark.parametrize("files", [1, 2, None])
@pytest.mark.parametrize(
    "orientation", [[[0, -1], [1, -1], [2, 1]], [[0, 1], [1, -1], [2, -1]], [[2, 1], [0, -1], [1, -1]]]
)  # head first, feet first, sagittal
def test_it_equals_the_nifti_mask(orientation, files, thresholds, body, run_cli, tmp_path):
    thresholds("ct", {"liver": 7, "spleen": 3})
    voxels, affine = turned(*body, np.array(orientation))
    slices = dicom_slices(voxels, affine)
    if files:
        slices = [multi_frame(slices[::-1][start::files]) for start in range(files)]
        slices[0].SOPInstanceUID = "1.2.9"
    seg, mask = predict_both_formats(run_cli, save_by_uid(tmp_path / "ct", slices), tmp_path / "out", [7, 3])
    assert (np.sum(mask == 7), np.sum(mask == 3)) == (384, 24)
    [series] = seg.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == "1.2.3.1"
    referenced = [item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence]
    assert sorted(referenced) == sorted(dataset.SOPInstanceUID for dataset in slices)


@needs_highdicom
@pytest.mark.parametrize("case", ["tilted", "one slice", "empty"])
def test_unusual_volumes(case, thresholds, body, run_cli, tmp_path):
    thresholds("ct", ["liver"])
    voxels, affine = body
    if case == "tilted":
        affine[:3, :2] = nibabel.eulerangles.euler2mat(x=0.3) @ affine[:3, :2]
    voxels = {"tilted": voxels, "one slice": voxels[:, :, 8:9], "empty": voxels.clip(max=0)}[case]
    _, mask = predict_both_formats(
        run_cli, save_by_uid(tmp_path / "ct", dicom_slices(voxels, affine)), tmp_path / "out", [1]
    )
    assert mask.sum() == np.sum(voxels >= 100)


@needs_highdicom
def test_codes_patient_and_chosen_series(thresholds, body, run_cli, tmp_path):
    import highdicom

    expected = {
        "aorta": ("15825003", None),
        "gallbladder": ("28231008", None),
        "left_kidney": ("64033007", "7771000"),
        "Kidney-Right": ("64033007", "24028007"),
        "liver": ("10200004", None),
        "pancreas": ("15776009", None),
        "spleen": ("78961009", None),
        "stomach": ("69695003", None),
        "tumour": ("108369006", None),
        "zone à 病変": ("85756007", None),
    }
    thresholds("ct", [*expected, "a\\" + "é" * 70])
    slices = dicom_slices(*body, series=1) + dicom_slices(*body, series=2)
    for dataset in slices:
        dataset.SpecificCharacterSet, dataset.PatientName, dataset.PatientID, dataset.PatientSex = (
            "ISO_IR 100",
            "Müß^A",
            "7",
            "U",
        )
        dataset.StudyInstanceUID, dataset.FrameOfReferenceUID, dataset.StudyDescription = "1.2.5", "1.2.6", "Côlon"
    predict_both_formats(run_cli, save_by_uid(tmp_path / "ct", slices), tmp_path, [1, 2], "--series", "2")
    seg = highdicom.seg.segread(tmp_path / "ct_seg.dcm")
    assert (seg.PatientName, seg.PatientID, seg.StudyDescription) == ("Müß^A", "7", "Côlon")
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == ("1.2.5", "1.2.6")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3.2"
    assert seg.get_pixels_by_source_instance(["1.2.3.2.9"], segment_numbers=[1]).sum() == 96
    assert seg.SegmentSequence[-1].SegmentLabel == "a " + "é" * 31
    for segment, (label, (code, laterality)) in zip(seg.SegmentSequence, expected.items(), strict=False):
        [kind] = segment.SegmentedPropertyTypeCodeSequence
        modifiers = [item.CodeValue for item in kind.get("SegmentedPropertyTypeModifierCodeSequence", [])]
        assert (segment.SegmentLabel, kind.CodeValue, modifiers) == (label, code, [laterality] if laterality else [])
        assert (kind.CodingSchemeDesignator, segment.SegmentAlgorithmType) == ("SCT", "AUTOMATIC")


@needs_highdicom
def test_a_real_deidentified_series(thresholds, shared_directory, run_cli, tmp_path, caplog):
    thresholds("ct", ["enhancing", "bone"])
    seg, mask = predict_both_formats(run_cli, shared_directory / "data" / "ct_dicom" / "series", tmp_path, [1, 2])
    assert np.sum(mask == 2) > 10_000
    assert seg.StudyInstanceUID.is_valid
    assert "has no StudyInstanceUID or SeriesInstanceUID" in caplog.text


def test_refusals_come_before_any_work(thresholds, body, run_cli_expecting_error, image_dataset, tmp_path, monkeypatch):
    options = ["--output", tmp_path / "out", "--format", "dicom-seg"]
    save_series(tmp_path / "ct", dicom_slices(*body))
    thresholds("picture", ["lesion"])
    assert "is for CT bundles" in run_cli_expecting_error("predict", "any", image_dataset / "test" / "images", *options)
    thresholds("ct", ["liver"])
    nifti = save_nifti(tmp_path / "a.nii", *body)
    assert "a.nii is not DICOM" in run_cli_expecting_error("predict", "any", tmp_path / "ct", nifti, *options)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    assert "pip install highdicom" in run_cli_expecting_error("predict", "any", tmp_path / "ct", *options)
    assert not (tmp_path / "out").exists()
