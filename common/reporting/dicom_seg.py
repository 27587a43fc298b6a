"""A mask as a DICOM Segmentation of its source series, through highdicom."""

import logging
import re
from functools import cache
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from .. import __version__
from ..io.label_colours import Colour, get_label_colours
from ..io.readers.dicom_series import read_series_slices
from ..io.readers.dicom_slices import DicomSlice
from ..labels import build_class_table, normalize_label_name
from ..settings import Settings
from ..utils.atomic import atomic_write

logger = logging.getLogger(__name__)
LATERALITY_CODES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
PATIENT_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
REFERENCE_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
STUDY_KEYWORDS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


def write_dicom_seg(path: Path, mask: np.ndarray, source: Path, series: str | None, settings: Settings) -> None:
    """`mask` is on the grid that `source` was read to: (column, row, slice)."""
    slices = read_series_slices(source, series)
    header = read_source_header(slices, source)
    frames = mask.T if mask.any() else mask.T[:1]  # Else an empty mask takes a frame for each label and slice.
    if settings.ids != list(range(len(settings.ids))):  # Segments are numbered from 1 without gaps.
        frames = np.array(build_class_table(settings.labels), np.uint8)[frames]
    placeholders = [build_placeholder_slice(dicom_slice, slices[0], header) for dicom_slice in slices[: len(frames)]]
    algorithm = highdicom.AlgorithmIdentificationSequence(
        f"edgeseg {settings.network}", codes.DCM.ArtificialIntelligence, __version__
    )
    colours = get_label_colours(settings.labels).items()
    seg = highdicom.seg.Segmentation(
        placeholders,
        frames,
        "BINARY",  # The type that every viewer of segmentations reads.
        [
            build_segment_description(number, label, colour, algorithm)
            for number, (label, colour) in enumerate(colours, 1)
        ],
        series_instance_uid=highdicom.UID(),
        series_number=300,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="edgeseg",
        manufacturer_model_name=settings.network,
        software_versions=__version__,
        device_serial_number="none",
        series_description="edgeseg automatic segmentation, for research",
        specific_character_set="ISO_IR 192",
    )
    seg.copy_patient_and_study_information(header)
    update_source_references(seg, slices, [item.SOPInstanceUID for item in placeholders], header.SOPClassUID)
    with atomic_write(path) as temporary_path:
        seg.save_as(temporary_path)


def read_source_header(slices: list[DicomSlice], source: Path) -> Dataset:
    """The first file's header, with the identifiers that de-identification emptied regenerated."""
    header = pydicom.dcmread(slices[0].pixels.path, stop_before_pixels=True, force=True)
    header.remove_private_tags()
    header.decode()
    header.SOPClassUID = (
        header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or uid.CTImageStorage
    )
    missing = [key for key in REFERENCE_KEYWORDS if not header.get(key)]
    for key in missing:
        setattr(header, key, uid.generate_uid(entropy_srcs=[key, get_instance_uid(slices[0])]))
    if missing:
        logger.warning("%s has no %s, so a viewer may not link its segmentation to it", source, " or ".join(missing))
    return header


def get_instance_uid(dicom_slice: DicomSlice) -> str:
    """Some tools empty the identifier in the dataset and leave the one in the file's meta information."""
    if dicom_slice.instance_uid:
        return dicom_slice.instance_uid
    meta = pydicom.dcmread(dicom_slice.pixels.path, specific_tags=["SOPInstanceUID"], force=True).file_meta
    return meta.get("MediaStorageSOPInstanceUID") or uid.generate_uid(
        entropy_srcs=[ascii(dicom_slice.pixels.path.resolve())]
    )


def build_placeholder_slice(dicom_slice: DicomSlice, first: DicomSlice, header: Dataset) -> Dataset:
    """A plain CT slice with the geometry that was segmented.

    highdicom rejects inputs that the reader accepts: missing or odd attributes, orientations that differ by rounding,
    and a series in several multi-frame files.
    """
    spacing = np.linalg.norm(first.axes, axis=1)
    geometry = {
        "ImagePositionPatient": dicom_slice.position,
        "ImageOrientationPatient": (first.axes / spacing[:, None]).ravel(),
        "PixelSpacing": spacing[::-1],
        "SliceThickness": [first.thickness],
    }
    dataset = Dataset()
    for key in PATIENT_KEYWORDS + STUDY_KEYWORDS:  # required, but may be empty
        setattr(dataset, key, None)
    for key, values in geometry.items():
        setattr(dataset, key, [format_number_as_ds(round(float(value), 9)) for value in values])
    for key in REFERENCE_KEYWORDS:
        dataset.add(header[key])
    if header.get("LossyImageCompression") == "01":
        dataset.LossyImageCompression = "01"
    dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.Modality = uid.CTImageStorage, uid.generate_uid(), "CT"
    dataset.Rows, dataset.Columns = first.pixels.rows, first.pixels.columns
    return dataset


def update_source_references(
    seg: Dataset, slices: list[DicomSlice], placeholder_uids: list[str], sop_class: str
) -> None:
    """Point the references at the real files and frames, instead of the placeholder slices."""
    instances = {
        path: get_instance_uid(dicom_slice) for path, dicom_slice in {item.pixels.path: item for item in slices}.items()
    }
    replaced = dict(zip(placeholder_uids, slices, strict=False))
    for frame in seg.PerFrameFunctionalGroupsSequence:
        [item] = frame.DerivationImageSequence[0].SourceImageSequence
        if dicom_slice := replaced.get(item.ReferencedSOPInstanceUID):  # The frames of one slice share their item.
            item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, instances[dicom_slice.pixels.path]
            if dicom_slice.pixels.frames > 1:
                item.ReferencedFrameNumber = dicom_slice.frame + 1
    files = []
    for instance in dict.fromkeys(instances.values()):
        files.append(Dataset())
        files[-1].ReferencedSOPClassUID, files[-1].ReferencedSOPInstanceUID = sop_class, instance
    seg.SourceImageSequence = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = files


def build_segment_description(
    number: int, label: str, colour: Colour, algorithm: highdicom.AlgorithmIdentificationSequence
) -> highdicom.seg.SegmentDescription:
    """A name that SNOMED does not have is coded as tissue. The segment's label holds it in any case."""
    words = normalize_label_name(label).split()
    lateralities = [LATERALITY_CODES[word] for word in words if word in LATERALITY_CODES]
    structure_name = " ".join(word for word in words if word not in LATERALITY_CODES)
    exact_match = get_known_codes().get(" ".join(words))
    category, property_type = exact_match or get_known_codes().get(structure_name, (codes.SCT.Tissue, codes.SCT.Tissue))
    text = re.sub(r"[\\\x00-\x1f]", " ", label).encode(errors="replace")[:64].decode(errors="ignore")  # DICOM's limits
    description = highdicom.seg.SegmentDescription(number, text, category, property_type, "AUTOMATIC", algorithm)
    description.RecommendedDisplayCIELabValue = list(highdicom.color.CIELabColor.from_rgb(*colour).value)
    if len(lateralities) == 1 and not exact_match:
        laterality = highdicom.sr.CodedConcept.from_code(lateralities[0])
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [laterality]
    return description


@cache
def get_known_codes() -> dict[str, tuple[Code, Code]]:
    """The category and type for each name, from DICOM's lists of anatomy and lesions that may be segmented."""
    lists = [
        (codes.SCT.AnatomicalStructure, codes.cid7192),
        (codes.SCT.MorphologicallyAbnormalStructure, codes.cid7194),
    ]
    known = {
        normalize_label_name(code.meaning): (category, code)
        for category, group in lists
        for code in group.concepts.values()
        if code.scheme_designator == "SCT"
    }
    return known | dict.fromkeys(("tumor", "tumour"), known["neoplasm"])
