"""The header of a DICOM file, as one DicomSlice for each of its frames."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue

from ...errors import InputError
from ..validation import validate_volume_shape
from .dicom_pixels import PixelData, locate_pixels

CT_CLASSES = tuple(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("2", "2.1", "2.2"))  # Classic, enhanced, converted.
SECONDARY_CAPTURE_CLASS = "1.2.840.10008.5.1.4.1.1.7"
NON_IMAGE_MODALITIES = ("SEG", "RTDOSE", "RTIMAGE")


@dataclass(frozen=True, eq=False)
class DicomSlice:
    """One frame of a file. The geometry is in LPS, and is NaN where the file has none."""

    pixels: PixelData
    frame: int
    series_uid: str
    series_number: str
    description: str
    modality: str
    instance_uid: str
    is_screenshot: bool
    image_type: tuple[str, ...]
    acquisition_number: str
    acquisition_time: float  # Seconds since midnight, or NaN.
    position: np.ndarray
    axes: np.ndarray  # The steps to the next column and the next row, in mm: (2, 3).
    thickness: float
    slope: float
    intercept: float
    rescale_type: str

    @property
    def has_geometry(self) -> bool:
        return bool(np.isfinite(self.position).all() and np.isfinite(self.axes).all() and self.axes.any(axis=1).all())

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.axes)
        return normal / np.linalg.norm(normal)

    @property
    def file_name(self) -> str:
        return self.pixels.path.name


def read_slices(path: Path) -> list[DicomSlice]:
    """Return a file's frames. Reports, contours, scouts and other files that accompany a series have none."""
    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        pixels = locate_pixels(path, header, file)
    sop_class = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    if pixels is None:
        if not sop_class or sop_class in CT_CLASSES:
            raise EOFError("it has no pixel data")
        return []
    if (
        header.get("Modality") in NON_IMAGE_MODALITIES
        or "LOCALIZER" in (header.get("ImageType") or ())
        or header.get("SamplesPerPixel", 1) > 1
    ):
        return []
    validate_volume_shape((pixels.columns, pixels.rows, pixels.frames), pixels.dtype.itemsize)
    frames, shared = header.get("PerFrameFunctionalGroupsSequence"), header.get("SharedFunctionalGroupsSequence") or []
    if pixels.frames > 1 and len(frames or ()) != pixels.frames:
        if header.get("SOPClassUID") in CT_CLASSES:
            raise InputError("its frames have no geometry of their own. Export it with one file for each slice.")
        return []
    frame_groups = [[frame, *shared] for frame in frames] if frames else [list(shared)]
    return [_build_slice(header, groups, pixels, frame) for frame, groups in enumerate(frame_groups)]


def _build_slice(header: pydicom.Dataset, groups: list[pydicom.Dataset], pixels: PixelData, frame: int) -> DicomSlice:
    """`groups` are the functional groups in which a multi-frame file keeps this frame's attributes."""

    def get_value(key: str, sequence: str = "", default: Any = "") -> Any:
        datasets = [*(group[sequence][0] for group in groups if sequence and group.get(sequence)), header]
        return next((value for dataset in datasets if (value := dataset.get(key)) not in (None, "")), default)

    def get_numbers(key: str, sequence: str, default: Any) -> Any:
        return np.array(get_value(key, sequence, default), float).reshape(np.shape(default))

    cosines = get_numbers("ImageOrientationPatient", "PlaneOrientationSequence", [np.nan] * 6).reshape(2, 3)
    row_spacing, column_spacing = get_numbers("PixelSpacing", "PixelMeasuresSequence", [np.nan] * 2)
    terms = get_value("FrameType", "CTImageFrameTypeSequence") or get_value("ImageType")
    image_type = tuple(str(term).upper() for term in (terms if isinstance(terms, MultiValue) else [terms]))
    time = re.match(r"(\d\d):?(\d\d):?(\d\d)", str(get_value("AcquisitionTime")))
    return DicomSlice(
        pixels=pixels,
        frame=frame,
        series_uid=str(get_value("SeriesInstanceUID")),
        series_number=str(get_value("SeriesNumber")),
        description=str(get_value("SeriesDescription")),
        modality=str(get_value("Modality")),
        instance_uid=str(get_value("SOPInstanceUID")),
        is_screenshot=str(get_value("SOPClassUID")).startswith(SECONDARY_CAPTURE_CLASS)
        or any("SCREEN" in term for term in image_type),
        image_type=image_type,
        acquisition_number=str(
            get_value("FrameAcquisitionNumber", "FrameContentSequence") or get_value("AcquisitionNumber")
        ),
        acquisition_time=int(time[1]) * 3600 + int(time[2]) * 60 + int(time[3]) if time else np.nan,
        position=get_numbers("ImagePositionPatient", "PlanePositionSequence", [np.nan] * 3),
        axes=cosines * [[column_spacing], [row_spacing]],
        thickness=abs(float(get_numbers("SliceThickness", "PixelMeasuresSequence", 1))) or 1.0,
        slope=float(get_numbers("RescaleSlope", "PixelValueTransformationSequence", 1)) or 1.0,
        intercept=float(get_numbers("RescaleIntercept", "PixelValueTransformationSequence", 0)),
        rescale_type=str(get_value("RescaleType", "PixelValueTransformationSequence")).strip().upper(),
    )
