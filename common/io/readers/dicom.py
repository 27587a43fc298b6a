"""DICOM reader: a series as a Volume, with its affine, its rescale and its padding set to air."""

from pathlib import Path

import numpy as np

from ...errors import InputError
from ..images import LPS_TO_RAS, Volume
from ..validation import validate_volume_shape
from .dicom_pixels import read_frames
from .dicom_series import POSITION_TOLERANCE, read_series_slices
from .dicom_slices import DicomSlice

AIR = -1000  # HU


def read_dicom(path: Path, series: str | int | None = None) -> Volume:
    """The grid is (column, row, slice), with slices in the order of their positions along the normal."""
    slices = read_series_slices(path, series)
    dtype = np.result_type(*{item.pixels.dtype for item in slices})
    shape = validate_volume_shape((*slices[0].pixels.shape[::-1], len(slices)), dtype.itemsize)
    affine = LPS_TO_RAS @ _compute_affine(slices)
    voxels = np.empty(shape[::-1], dtype)
    read_frames([(item.pixels, item.frame) for item in slices], voxels)
    for values, dicom_slice in zip(voxels, slices, strict=True):
        _replace_padding(values, dicom_slice)
    slopes, intercepts = np.array([(item.slope, item.intercept) for item in slices]).T
    slope, intercept = (values if np.ptp(values) else float(values[0]) for values in (slopes, intercepts))
    return Volume(voxels.T, affine, slope, intercept)


def _replace_padding(values: np.ndarray, dicom_slice: DicomSlice) -> None:
    """Set the padding of one slice's stored `values` to air, in place.

    Padding at or below air stays: raising it would give a series without its intercept the air that proves it CT.
    """
    padding, slope, intercept = dicom_slice.pixels.padding_range, dicom_slice.slope, dicom_slice.intercept
    if padding is None or max(value * slope + intercept for value in padding) <= AIR:
        return
    matches = (values >= padding[0]) & (values <= padding[1])
    # Padding extends inwards from the border. Elsewhere the same value is tissue or saturated metal.
    is_padding = np.zeros_like(matches)
    for source, target in ((matches, is_padding), (matches.T, is_padding.T)):
        for step in (1, -1):
            target[::step] |= np.logical_and.accumulate(source[::step])
    limits = np.iinfo(values.dtype)
    values[is_padding] = np.clip(round((AIR - intercept) / slope), limits.min, limits.max)


def _compute_affine(slices: list[DicomSlice]) -> np.ndarray:
    """The step between slices comes from their positions, so a tilted gantry gives a shear."""
    positions = np.array([item.position for item in slices])
    step = slices[0].normal * slices[0].thickness
    if len(slices) > 1:
        step = (positions[-1] - positions[0]) / (len(slices) - 1)
        deviations = positions - positions[0] - np.arange(len(slices))[:, None] * step
        if np.abs(deviations).max() > min(POSITION_TOLERANCE, np.linalg.norm(step) / 4):
            gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
            median_gap = np.sort(gaps)[(len(gaps) - 1) // 2]
            index = int(np.abs(gaps - median_gap).argmax())
            raise InputError(
                f"a slice is missing or the spacing is uneven: {slices[index].file_name} and "
                f"{slices[index + 1].file_name} are {gaps[index]:.3g} mm apart, and others {median_gap:.3g} mm. "
                "Export the whole series again, evenly spaced."
            )
    affine = np.eye(4)
    affine[:3] = np.transpose([*slices[0].axes, step, positions[0]])
    return affine
