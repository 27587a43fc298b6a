"""Small inputs of every kind, written independently of the code under test."""

from itertools import permutations, product

import nibabel
import numpy as np
import pydicom
import SimpleITK
from pydicom import encaps, uid

from edgeseg.data.phantoms import generate_abdomen
from edgeseg.labels import SYNAPSE_LABELS

ORIENTATIONS = [np.array([order, signs]).T for order in permutations(range(3)) for signs in product((1, -1), repeat=3)]
LPS = np.diag([-1.0, -1, 1, 1])


def phantom():
    """Hounsfield units, Synapse ids and a RAS affine, with a different length and spacing on each axis."""
    volume, mask = generate_abdomen(SYNAPSE_LABELS, np.random.default_rng(0))
    affine = np.diag([4.0, 5.0, 8.0, 1.0])
    affine[:3, 3] = -120.5, -98.25, 31
    return volume.pixels[:, 4:60, 5:11].copy(), mask[:, 4:60, 5:11].copy(), affine


def axial(ras):
    """A RAS array as (superior, left, posterior)."""
    return ras[::-1, ::-1].transpose(2, 0, 1)


def turned(array, affine, orientation):
    image = nibabel.Nifti1Image(array, affine).as_reoriented(orientation)
    return np.asarray(image.dataobj), image.affine


def save_nifti(path, array, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def save_itk(path, array, affine, fields=None, compress=True):
    """A fourth axis, if any, comes first and becomes the components."""
    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(array.T), isVector=array.ndim == 4)
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    for key, value in (fields or {}).items():
        image.SetMetaData(key, str(value))
    SimpleITK.WriteImage(image, str(path), compress)
    return path


def build_dataset(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def format_decimals(values, decimal_places=6):
    return [f"{value:.{decimal_places}f}" for value in values]


def dicom_slices(hounsfield, affine, series=1, rescales=None, stored=np.uint16, decimal_places=6):
    """A dataset for each slice of a (column, row, slice) volume."""
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    slices = []
    for index in range(hounsfield.shape[2]):
        slope, intercept = rescales[index] if rescales else (1, -1100)
        dataset = build_dataset(
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=f"1.2.3.{series}.{index + 1}",
            SeriesInstanceUID=f"1.2.3.{series}",
            SeriesNumber=series,
            SeriesDescription=f"phase {series}",
            Modality="CT",
            InstanceNumber=(index * 5) % 7,
            ImagePositionPatient=format_decimals((lps @ [0, 0, index, 1])[:3], decimal_places),
            ImageOrientationPatient=format_decimals((lps[:3, :2] / spacing).T.ravel()),
            PixelSpacing=format_decimals(spacing[::-1]),
            SliceThickness=3,
            RescaleSlope=slope,
            RescaleIntercept=intercept,
            Rows=hounsfield.shape[1],
            Columns=hounsfield.shape[0],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=int(np.dtype(stored).kind == "i"),
        )
        dataset.add_new("PixelData", "OW", ((hounsfield[:, :, index].T - intercept) / slope).astype(stored).tobytes())
        slices.append(dataset)
    return slices


def multi_frame(slices):
    """Enhanced CT, with the geometry and rescale in functional groups."""
    first = slices[0]
    per_frame_keywords = ("Image", "PixelSpacing", "SliceThickness", "Rescale", "PixelData")
    dataset = build_dataset(
        **{element.keyword: element.value for element in first if not element.keyword.startswith(per_frame_keywords)}
    )
    dataset.SOPClassUID, dataset.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    dataset.SharedFunctionalGroupsSequence = [
        build_dataset(
            PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[build_dataset(PixelSpacing=first.PixelSpacing, SliceThickness=3)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            PlanePositionSequence=[build_dataset(ImagePositionPatient=dicom_slice.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                build_dataset(RescaleSlope=dicom_slice.RescaleSlope, RescaleIntercept=dicom_slice.RescaleIntercept)
            ],
        )
        for dicom_slice in slices
    ]
    dataset.add_new("PixelData", "OW", b"".join(dicom_slice.PixelData for dicom_slice in slices))
    return dataset


def save_dicom(path, dataset, syntax=uid.ExplicitVRLittleEndian):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.preamble = bytes(128)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.FileMetaInformationGroupLength = 0
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.TransferSyntaxUID = syntax
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian, dataset.is_implicit_VR = syntax.is_little_endian, syntax.is_implicit_VR
    pydicom.dcmwrite(path, dataset)
    return path


def save_series(directory, slices, syntax=uid.ExplicitVRLittleEndian, prefix="IM"):
    """Without extensions, under names in another order than the slices."""
    numbers = np.random.default_rng(0).permutation(len(slices))
    return [
        save_dicom(directory / f"{prefix}{n}", dicom_slice, syntax)
        for n, dicom_slice in zip(numbers, slices, strict=True)
    ]


def compress(dataset, codec, temporary_directory):
    """Compress the dataset's frames in place, with ITK's "JPEG" (lossless) or "JPEG2000". Returns the syntax."""
    stored = np.int16 if dataset.PixelRepresentation else np.uint16
    frames = []
    for frame in np.frombuffer(dataset.PixelData, stored).reshape(-1, dataset.Rows, dataset.Columns):
        SimpleITK.WriteImage(
            SimpleITK.GetImageFromArray(frame), str(temporary_directory / "frame.dcm"), True, compressor=codec
        )
        written = pydicom.dcmread(temporary_directory / "frame.dcm")
        table = int.from_bytes(written.PixelData[4:8], "little")
        frames.append(written.PixelData[16 + table :])
    (temporary_directory / "frame.dcm").unlink()
    dataset.add(pydicom.DataElement("PixelData", "OB", encaps.encapsulate(frames), is_undefined_length=True))
    return written.file_meta.TransferSyntaxUID
