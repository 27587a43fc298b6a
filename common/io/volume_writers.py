"""NIfTI and NRRD encoding of a CT mask, with its volume's geometry and its label names."""

import json
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

import nibabel
import numpy as np
from isal import igzip

from ..labels import Labels
from .images import LENGTH_UNITS, LPS_TO_RAS, Volume, list_corner_indices
from .label_colours import get_label_colours

QFORM_TOLERANCE = 0.1  # mm, or voxels where they are smaller. Covers the rounding of DICOM positions.
SLAB_SLICE_COUNT = 64


def requires_nrrd(volume: Volume) -> bool:
    """Return whether ITK cannot align a NIfTI mask with `volume`.

    ITK rejects a sheared sform that has no qform. It also converts NIfTI's units to mm, but not those of other formats.
    """
    if geometry := volume.get_nifti_geometry():
        return geometry.qform is None and _compute_qform(volume) is None
    return volume.unit not in (1, None) or _compute_qform(volume) is None


def write_nifti(path: Path, mask: np.ndarray, volume: Volume, labels: Labels) -> None:
    header = nibabel.Nifti1Header()
    header.set_data_shape(mask.shape)
    header.set_data_dtype(np.uint8)
    if geometry := volume.get_nifti_geometry():
        for key, value in geometry.fields.items():
            header[key] = value
    else:
        qform = _compute_qform(volume)
        header.set_zooms(volume.spacing or np.linalg.norm(volume.affine[:3, :3], axis=0))
        header.set_qform(qform, "unknown" if qform is None else "scanner")
        header.set_sform(volume.affine_mm, "scanner")
        header.set_xyzt_units("unknown" if volume.unit is None else "mm")
    header.set_intent("label")
    header.extensions.append(nibabel.nifti1.Nifti1Extension("caret", _format_label_table(labels)))
    with igzip.open(path, "wb", compresslevel=1) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        header.write_to(file)
        _write_voxels(file, mask)


def write_nrrd(path: Path, mask: np.ndarray, volume: Volume, labels: Labels) -> None:
    """Write in the volume's own length unit. SimpleITK cannot write `space units`, nor to every path."""
    *directions, origin = (f"({x!r},{y!r},{z!r})" for x, y, z in (LPS_TO_RAS @ volume.affine)[:3].T.tolist())
    unit_name = next((name for name, unit in LENGTH_UNITS.items() if unit == volume.unit), "")
    lines = [
        "NRRD0004",
        "type: uint8",
        "dimension: 3",
        "space: left-posterior-superior",
        "sizes: {} {} {}".format(*mask.shape),
        f"space directions: {' '.join(directions)}",
        "kinds: domain domain domain",
        "encoding: gzip",
        "space units:" + f' "{unit_name}"' * 3,
        f"space origin: {origin}",
        "labels:=" + json.dumps(dict(labels)).replace("\\", "\\\\"),
    ]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        with igzip.open(file, "wb", compresslevel=1) as stream:
            _write_voxels(stream, mask)


def _compute_qform(volume: Volume) -> np.ndarray | None:
    """Return the affine in mm with orthogonal axes, or None if that would displace a voxel (a shear)."""
    affine, qform = volume.affine_mm, volume.affine_mm
    rotation, triangular = np.linalg.qr(affine[:3, :3])
    qform[:3, :3] = rotation * triangular.diagonal()
    displacement = np.linalg.norm((qform - affine) @ list_corner_indices(volume.shape), axis=0).max()
    return qform if displacement <= QFORM_TOLERANCE * min(1, *np.abs(triangular.diagonal())) else None


def _format_label_table(labels: Labels) -> bytes:
    """Return the labels as the XML of a Caret extension, NIfTI's registered extension with a label table."""
    root = ElementTree.Element("CaretExtension")
    information = ElementTree.SubElement(root, "VolumeInformation", Index="0")
    table = ElementTree.SubElement(information, "LabelTable")
    for label, colour in get_label_colours(labels).items():
        red, green, blue = (f"{value / 255:.4f}" for value in colour)
        entry = ElementTree.SubElement(
            table, "Label", Key=str(labels[label]), Red=red, Green=green, Blue=blue, Alpha="1"
        )
        # XML has no escape for control characters or surrogates.
        entry.text = "".join(character if character.isprintable() else " " for character in label)
    ElementTree.SubElement(information, "VolumeType").text = "Label"
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True)


def _write_voxels(file: BinaryIO, mask: np.ndarray) -> None:
    """Write `mask` as uint8 in Fortran order, without copying all of it."""
    buffer = np.empty((min(SLAB_SLICE_COUNT, mask.shape[2]), *mask.shape[1::-1]), np.uint8)
    for start in range(0, mask.shape[2], len(buffer)):
        slab = mask[:, :, start : start + len(buffer)].T
        for row in range(slab.shape[1]):  # Row by row, transposing a C-ordered mask stays in the cache.
            buffer[: len(slab), row] = slab[:, row]
        for plane in buffer[: len(slab)]:
            file.write(plane.data)
