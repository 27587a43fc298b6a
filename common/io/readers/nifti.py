"""NIfTI reader: nibabel parses the header, and the voxels are streamed so that a volume is never copied."""

from pathlib import Path

import nibabel
import numpy as np
from isal import igzip  # Several times as fast as zlib, which would otherwise be most of a volume's read time.

from ...errors import InputError
from ..images import NiftiGeometry, Volume
from ..validation import validate_volume_shape

CHUNK_BYTES = 2**20
UNITS = {1: 1000.0, 2: 1.0, 3: 0.001}  # NIfTI's codes for the metre, the millimetre and the micron, in mm.
GEOMETRY_FIELDS = (
    "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z", "pixdim",
    "sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units",
)  # fmt: skip


def read_nifti(path: Path) -> Volume:
    """The affine is all zeros if the header has none."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    with igzip.open(path) if compressed else path.open("rb") as file:
        header = _parse_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        dtype = header.get_data_dtype()
        if dtype.kind not in "iuf":
            raise InputError("its voxels are colours or complex numbers. Export one real value for each voxel.")
        shape = validate_volume_shape(header.get_data_shape(), dtype.itemsize)
        file.seek(max(header.get_data_offset(), header.single_vox_offset))
        voxels = np.empty(shape[::-1], dtype.newbyteorder("="))
        buffer = voxels.reshape(-1).view(np.uint8).data
        for start in range(0, len(buffer), CHUNK_BYTES):
            chunk = buffer[start : start + CHUNK_BYTES]
            if file.readinto(chunk) < len(chunk):
                raise EOFError("it ends before its last voxel")
        file.read(1)  # Reaching the end makes gzip verify its checksum.
    if not dtype.isnative:
        voxels.byteswap(inplace=True)
    affine = header.get_best_affine() if header["sform_code"] or header["qform_code"] else np.zeros((4, 4))
    slope, intercept = header.get_slope_inter()
    unit = UNITS.get(int(header["xyzt_units"]) % 8, 1.0)
    return Volume(voxels.T, affine, slope or 1.0, intercept or 0.0, unit, _read_geometry(header, affine))


def _read_geometry(header: nibabel.Nifti1Header, affine: np.ndarray) -> NiftiGeometry:
    try:
        qform = header.get_qform() if header["qform_code"] else None
    except ValueError:  # An invalid quaternion does not affect the sform.
        qform = None
    is_usable = qform is not None and np.isfinite(qform).all()
    return NiftiGeometry({key: header[key].copy() for key in GEOMETRY_FIELDS}, affine, qform if is_usable else None)


def _parse_header(block: bytes) -> nibabel.Nifti1Header:
    for version in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if version.may_contain_header(block):
            return version(block[: version.sizeof_hdr])
    raise ValueError("it has no NIfTI header")
