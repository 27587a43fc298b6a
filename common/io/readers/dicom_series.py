"""Selection and validation of the slices that form one CT volume in a DICOM file or directory."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..paths import find_dicom_directories, is_dicom, list_visible_entries
from ..validation import wrap_read_errors
from .dicom_pixels import read_frames
from .dicom_slices import DicomSlice, read_slices

POSITION_TOLERANCE = 0.25  # mm by which a slice may deviate from an even grid.
SAME_POSITION_TOLERANCE = 0.01  # mm
ACQUISITION_PAUSE = 5  # Seconds without a slice that separate two acquisitions.
MAX_LISTED_SERIES = 6
MAX_UNMARKED_SCREENSHOTS = 2  # More slices without geometry mean that the series itself has lost it.
# Converters write US ("unspecified") and the like on ordinary CT.
HOUNSFIELD_RESCALE_TYPE = re.compile(r"H\.?U\b.*|HOUN.*|US|UNSPECIFIED|UNKNOWN|NONE|NORMALIZED|CT.*|[\d.]*")
# DICOM's multi-energy and perfusion terms, and vendors' older ones. Monoenergetic images (VMI) are in HU.
NON_HOUNSFIELD_IMAGE_TYPE = re.compile(
    r"IODINE|MATERIAL|DENSITY|\b(MAT (SPECIFIC|FRACTIONAL|VALUE BASED|MODIFIED)|GSI MD|EFF ATOMIC NUM|Z ?EFF\w*"
    r"|EFF\w* ?Z|RHO|R?CB[FV]|MTT|TTP)\b"
)
VIRTUAL_NON_CONTRAST_IMAGE_TYPE = re.compile(r"\b(VNC|VUE|REMOVED)\b")


def read_series_slices(path: Path, series: str | int | None = None) -> list[DicomSlice]:
    """Return the slices of the only or the selected series, sorted by position along the normal."""
    slices_by_series: dict[str, list[DicomSlice]] = defaultdict(list)
    for file in _list_dicom_files(path):
        with wrap_read_errors(file):
            for dicom_slice in read_slices(file):
                slices_by_series[dicom_slice.series_uid].append(dicom_slice)
    slices = _select_series([_drop_screenshots(slices) for slices in slices_by_series.values()], series)
    for dicom_slice in slices:
        _validate_units(dicom_slice)
        _validate_geometry(dicom_slice, slices[0])
    normal = slices[0].normal
    slices = _drop_duplicates(sorted(slices, key=lambda dicom_slice: dicom_slice.position @ normal))
    _validate_acquisitions(slices)
    return slices


def _list_dicom_files(path: Path) -> list[Path]:
    """Return the DICOM files in a directory, or else in its subdirectories, as on a patient's disc."""
    if not path.is_dir():
        return [path]
    for directories in ([path], find_dicom_directories(path)):
        if files := [file for directory in directories for file in list_visible_entries(directory) if is_dicom(file)]:
            return files
    raise InputError("the directory holds no DICOM files. Give a DICOM directory, or a NIfTI, NRRD or MHA file.")


def _drop_screenshots(slices: list[DicomSlice]) -> list[DicomSlice]:
    """A series of secondary captures alone is kept, since converters store ordinary CT in that class."""
    slices = [item for item in slices if not item.is_screenshot] or slices
    located = [item for item in slices if item.has_geometry]
    return located if located and len(slices) - len(located) <= MAX_UNMARKED_SCREENSHOTS else slices


def _select_series(all_series: list[list[DicomSlice]], series: str | int | None) -> list[DicomSlice]:
    """A series with no geometry at all, such as a dose report's screenshot, is ignored beside one that has it."""
    stacks = [slices for slices in all_series if any(item.has_geometry for item in slices)] or all_series
    if not stacks:
        raise InputError("it holds no CT slices, only other DICOM (reports, contours, scouts). Give the CT series.")
    matches = [
        slices for slices in stacks if series is None or str(series) in (slices[0].series_uid, slices[0].series_number)
    ]
    if len(matches) == 1:
        return matches[0]
    if len(matches) > 2 and all(len(slices) == 1 for slices in matches):
        raise InputError(
            f"it holds several series: each of its {len(matches)} slices has its own SeriesInstanceUID, as some "
            "de-identification tools write. Export the series again with one UID, or convert it to NIfTI."
        )
    candidates = sorted(matches or stacks, key=len, reverse=True)
    listing = "; ".join(
        f"number {first.series_number[:12] or 'none'} ({first.modality[:16]} {first.description[:40]!r}, "
        f"{1 + len(rest)} slices, UID {first.series_uid[:64]})"
        for first, *rest in candidates[:MAX_LISTED_SERIES]
    )
    if len(candidates) > MAX_LISTED_SERIES:
        listing += f"; and {len(candidates) - MAX_LISTED_SERIES} more"
    cause = "it holds several series" if matches else f"it has no series {series}. It holds"
    raise InputError(f"{cause}: {listing}. Choose one by number or UID with --series, or move it to its own directory.")


def _validate_units(dicom_slice: DicomSlice) -> None:
    if dicom_slice.modality not in ("CT", "OT", ""):
        raise InputError(f"its modality is {dicom_slice.modality}, so it is not in Hounsfield units. Give a CT series.")
    image_type, rescale_type = "\\".join(dicom_slice.image_type), dicom_slice.rescale_type
    words = re.sub("[_-]", " ", image_type)
    if VIRTUAL_NON_CONTRAST_IMAGE_TYPE.search(words):
        words, rescale_type = "", rescale_type.removesuffix("_MOD")
    if NON_HOUNSFIELD_IMAGE_TYPE.search(words) or not HOUNSFIELD_RESCALE_TYPE.fullmatch(rescale_type):
        raise InputError(
            f"{dicom_slice.file_name} is a derived map (such as iodine, material density or effective Z), not in "
            f"Hounsfield units: its ImageType is '{image_type[:120]}' and its RescaleType '{rescale_type[:64]}'. "
            "Give the conventional or a virtual monoenergetic series."
        )


def _validate_geometry(dicom_slice: DicomSlice, first: DicomSlice) -> None:
    if not dicom_slice.has_geometry:
        raise InputError(
            f"{dicom_slice.file_name} has no geometry (position, orientation and pixel spacing), so left cannot "
            "be told from right. Export the original series, not screenshots of it."
        )
    if dicom_slice.pixels.shape != first.pixels.shape or np.abs(dicom_slice.axes - first.axes).max() > 0.002:
        raise InputError(
            f"{dicom_slice.file_name} and {first.file_name} differ in size, spacing or orientation. "
            "Move the slices of one stack to their own directory."
        )


def _drop_duplicates(slices: list[DicomSlice]) -> list[DicomSlice]:
    """Keep one of the files that repeat a slice. Values decide, since UIDs are both regenerated and reused."""
    unique, normal = slices[:1], slices[0].normal
    for previous, current in pairwise(slices):
        if (current.position - previous.position) @ normal >= SAME_POSITION_TOLERANCE:
            unique.append(current)
        elif not _is_duplicate(previous, current):
            raise InputError(
                f"{previous.file_name} and {current.file_name} lie at the same position, so the series is 4D or holds "
                "several phases or acquisitions. Move each to its own directory."
            )
    return unique


def _is_duplicate(first: DicomSlice, second: DicomSlice) -> bool:
    if first.pixels.path == second.pixels.path or np.abs(first.position - second.position).max() > POSITION_TOLERANCE:
        return False
    values = np.empty((2, *first.pixels.shape))
    read_frames([(first.pixels, first.frame), (second.pixels, second.frame)], values)
    return np.allclose(values[0] * first.slope + first.intercept, values[1] * second.slope + second.intercept)


def _validate_acquisitions(slices: list[DicomSlice]) -> None:
    """Reject acquisitions that overlap, even where their interleaved slices form an even grid."""
    positions = np.array([item.position for item in slices]) @ slices[0].normal
    times = np.array([item.acquisition_time for item in slices])
    sorted_times = np.sort(times)
    start_times = sorted_times[1:][np.diff(sorted_times) > ACQUISITION_PAUSE]
    groupings = {"AcquisitionNumber": [item.acquisition_number for item in slices]}
    if np.isfinite(times).all():
        groupings["AcquisitionTime"] = np.searchsorted(start_times, times, "right").tolist()
    for attribute, keys in groupings.items():
        if overlap := _find_overlap(positions, keys):
            first, second = (slices[index].file_name for index in overlap)
            raise InputError(
                f"it holds two acquisitions that overlap in position: {first} and {second} differ in {attribute}. "
                "Move each acquisition to its own directory."
            )


def _find_overlap(positions: np.ndarray, keys: Sequence[Hashable]) -> tuple[int, int] | None:
    """Return the first indices of two groups whose ranges of the sorted `positions` overlap.

    An acquisition is evenly spaced. If a group is not, `keys` merely vary and do not identify acquisitions.
    """
    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    stacks = [indices for indices in indices_by_key.values() if len(indices) > 1]
    for indices in stacks:
        gaps = np.diff(positions[indices])
        if np.ptp(gaps) > gaps.min() / 2:
            return None
    return next(((first[0], second[0]) for first, second in pairwise(stacks) if second[0] < first[-1]), None)
