"""Validation of header sizes and affines, and read errors that name their file."""

import errno
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import InputError

MAX_PIXELS = 175_000_000
MAX_VOXELS = 2**31
MAX_BYTES = 8 * 2**30
# Failures of the system, which say nothing about the file's content.
SYSTEM_ERROR_ADVICE = {
    errno.ENOSPC: "Free space on that disk.",
    errno.EDQUOT: "Free space on that disk.",
    errno.EMFILE: "Raise the limit on open files.",
    errno.ENFILE: "Raise the limit on open files.",
    errno.EIO: "Check the disk or the network mount.",
    errno.ESTALE: "Check the disk or the network mount.",
}
# How ITK, Teem, HDF5, the codecs and `threading` report a failed allocation.
ALLOCATION_FAILURE = re.compile(
    r"bad.alloc|(fail\w*|unable|cannot|can't|couldn't)( to)? (re|m|c)?alloc|(alloc\(.*\)|allocation) failed"
    r"|(out of|insufficient|not enough) memory|can't start new thread",
    re.IGNORECASE,
)


class FileError(InputError):
    """An InputError whose message already starts with its file."""


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Prefix each InputError in the block with `path`, and convert decoder exceptions to InputError."""
    try:
        if not path.exists():
            raise InputError("there is no such file or directory. Check the path.")
        if path.is_file() and path.stat().st_size == 0:
            raise InputError("the file is empty. Copy or export it again.")
        yield
    except (FileError, MemoryError, ImportError):
        raise
    except InputError as error:
        raise FileError(f"{path}: {error}") from None
    except PermissionError as error:
        raise FileError(f"{path}: permission to read it was denied. Change its permissions.") from error
    except Exception as error:  # Decoders raise almost any exception type on a damaged file.
        if ALLOCATION_FAILURE.search(str(error).replace(str(path), "")):
            raise MemoryError(f"{path}: there is not enough memory to decode it") from error
        if isinstance(error, OSError) and error.errno in SYSTEM_ERROR_ADVICE:
            raise FileError(
                f"{path}: reading failed at {error.filename or path}: {os.strerror(error.errno)}. "
                + SYSTEM_ERROR_ADVICE[error.errno]
            ) from error
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1][-300:]
        raise FileError(
            f"{path}: the file is truncated, damaged or not what its name says ({cause}). Copy or export it again."
        ) from error


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(str(length) for length in shape)


def validate_volume_shape(header_shape: Sequence[int], voxel_bytes: int) -> tuple[int, ...]:
    """The three axes of the volume that a header describes, if it is one volume and within the limits."""
    shape = tuple(int(length) for length in header_shape)
    voxel_count = math.prod(shape)
    if voxel_count > MAX_VOXELS or voxel_count * voxel_bytes > MAX_BYTES:
        raise InputError(
            f"the header claims {format_shape(shape)} voxels, over the limit of {MAX_VOXELS:,} voxels or "
            f"{MAX_BYTES >> 30} GiB. If the file is not damaged, crop or split it."
        )
    if min(shape, default=0) < 1:
        raise InputError(f"it holds no voxels (its size is {format_shape(shape)}). Export it again.")
    if math.prod(shape[3:]) > 1:
        raise InputError(f"it is 4D ({format_shape(shape)}). Save each phase or channel as a 3D file of its own.")
    return (*shape, 1, 1)[:3]


def validate_affine(affine: np.ndarray) -> None:
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 0.01 * np.linalg.norm(axes, axis=0).prod():
        raise InputError(
            "it has no usable geometry, so left cannot be told from right. "
            "Export it again with its orientation and spacing (the affine): an sform or qform in NIfTI, "
            "space directions in the space RAS, LAS or LPS in NRRD, or a TransformMatrix in MetaImage."
        )
