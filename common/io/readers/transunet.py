"""Reader for Synapse as preprocessed by TransUNet: .npz slices and .h5 volumes, each with an image and a label."""

import zipfile
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..images import RAS_TO_AXIAL, Volume
from ..paths import get_extension
from ..validation import validate_volume_shape

WINDOW = (-125.0, 275.0)


def read_transunet(path: Path, key: str) -> Volume:
    """The file's "image" or "label". The image's rescale undoes the window, so that no step applies it twice."""
    array = _read_npz_array(path, key) if get_extension(path) == ".npz" else _read_h5_array(path, key)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    array = array[None] if array.ndim == 2 else array.reshape(array.shape[:3])
    if key == "label":
        return Volume(array, RAS_TO_AXIAL.T, unit=None)
    if array.min() < -0.001 or array.max() > 1.001:
        raise InputError(
            f"its image runs from {array.min():g} to {array.max():g}, where TransUNet's files hold 0 to 1, and it has "
            "no geometry. Give the volume as NIfTI, NRRD, MHA or DICOM."
        )
    return Volume(array, RAS_TO_AXIAL.T, WINDOW[1] - WINDOW[0], WINDOW[0], unit=None)


def _read_npz_array(path: Path, key: str) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        _validate_key(key, [name.removesuffix(".npy") for name in archive.namelist()])
        with archive.open(f"{key}.npy") as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            validate_volume_shape(shape, dtype.itemsize)
            file.seek(0)
            return np.lib.format.read_array(file)


def _read_h5_array(path: Path, key: str) -> np.ndarray:
    import h5py

    with h5py.File(path, "r") as file:
        _validate_key(key, list(file))
        validate_volume_shape(file[key].shape, file[key].dtype.itemsize)
        return file[key][()]


def _validate_key(key: str, keys: list[str]) -> None:
    if key not in keys:
        raise InputError(
            f"it holds {str(keys[:8])[:200]} but no '{key}', as TransUNet's files do. Give a NIfTI file instead."
        )
