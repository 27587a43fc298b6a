"""NRRD and MetaImage readers, through SimpleITK."""

import re
from pathlib import Path

import numpy as np
import SimpleITK
from isal import isal_zlib

from ...errors import InputError
from ..images import LENGTH_UNITS, LPS_TO_RAS, Volume
from ..paths import get_extension
from ..validation import validate_volume_shape

# The NRRD spaces that ITK converts to LPS. It reads any other as if it were LPS.
NRRD_SPACES = re.compile(r"ras|las|lpst?|rightanteriorsuperior|leftanteriorsuperior|leftposteriorsuperior(time)?")
UNIT_ALIASES = {
    "": "mm", "?": "mm", "???": "mm", "unknown": "mm", "millimeter": "mm", "centimeter": "cm", "decimeter": "dm",
    "meter": "m", "micrometer": "um", "micron": "um", "\u00b5m": "um", "\u03bcm": "um", "nanometer": "nm",
    "inch": "in", "inche": "in",
}  # fmt: skip
COMPRESSED_METAIMAGE = re.compile(rb"^\s*CompressedData\s*=\s*[Tt1]", re.MULTILINE)


class _ItkBufferView:
    """Exposes an ITK image's buffer to numpy without a copy, and keeps it alive for as long as numpy needs it."""

    def __init__(self, image: SimpleITK.Image) -> None:
        self.image = image
        interface = SimpleITK.GetArrayViewFromImage(image).__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def read_itk(path: Path) -> Volume:
    layers, _ = _read_layers(path, layered=False)
    return layers[0]


def read_segments(path: Path) -> list[tuple[str, Volume, int]]:
    """Each segment of a 3D Slicer segmentation: its name, the layer that holds it and its value there."""
    layers, fields = _read_layers(path, layered=True)
    segments: list[tuple[str, Volume, int]] = []
    while (prefix := f"Segment{len(segments)}_") + "Name" in fields:
        # Before Slicer 4.11 every segment had a layer to itself, and these two fields did not exist.
        layer, value = fields.get(prefix + "Layer", len(segments)), fields.get(prefix + "LabelValue", 1)
        segments.append((fields[prefix + "Name"], layers[int(layer)], int(value)))
    return segments


def has_segments(path: Path) -> bool:
    return _create_reader(path).HasMetaDataKey("Segment0_Name")


def _create_reader(path: Path) -> SimpleITK.ImageFileReader:
    if re.search("[\ud800-\udfff]", str(path)):  # SimpleITK would abort the process.
        raise InputError("its path is not valid UTF-8, which the decoder needs. Rename the file or its directory.")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if get_extension(path) in (".mha", ".mhd") else "NrrdImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_layers(path: Path, layered: bool) -> tuple[list[Volume], dict[str, str]]:
    """One volume for each component, and the header's fields. The affine is all zeros if the header has none."""
    reader = _create_reader(path)
    components = reader.GetNumberOfComponents()
    voxel = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID(), components))
    if voxel.dtype.kind == "c":
        raise InputError("its voxels are complex numbers. Export one real value for each voxel.")
    size = (*reader.GetSize(), 1)[: max(3, reader.GetDimension())]
    shape = validate_volume_shape(size if layered or components == 1 else (*size, components), voxel.nbytes)
    with path.open("rb") as file:
        header = file.read(2**16)
    affine, units = np.zeros((4, 4)), np.ones(3)
    header_fields = _parse_header_fields(header)
    if reader.GetDimension() >= 3 and _has_orientation(header_fields):
        axes = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
        affine[:3, :3], affine[:, 3] = axes[:3, :3], (*reader.GetOrigin()[:3], 1)
        units = _parse_units(header_fields)
        affine[:3] *= units[:, None] / units[0]
    if COMPRESSED_METAIMAGE.search(header):
        voxels = _decompress_metaimage(path, header, np.empty((*shape[::-1], components), voxel.dtype))
    else:
        voxels = np.asarray(_ItkBufferView(reader.Execute())).reshape(*shape[::-1], components)
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return [Volume(layer, LPS_TO_RAS @ affine, unit=float(units[0])) for layer in voxels.T], fields


def _parse_header_fields(header: bytes) -> dict[str, str]:
    """Return the fields of an NRRD or MetaImage header in lower case, with no spaces in their names."""
    text = re.split(rb"\n\r?\n" if header.startswith(b"NRRD") else rb"ElementDataFile", header, maxsplit=1)[0]
    fields = re.findall(r"^([\w \t]+)(?::(?!=)|=)(.*)", text.decode(errors="replace").lower(), re.MULTILINE)
    return {"".join(name.split()): value.strip() for name, value in fields}


def _has_orientation(fields: dict[str, str]) -> bool:
    """Return whether the header tells left from right. ITK substitutes LPS where it does not."""
    if "spacedirections" not in fields:
        return bool(fields.keys() & {"transformmatrix", "orientation", "rotation"})
    if fields.get("spacedimension") == "4":  # ITK writes its 4D images in LPS, without naming the space.
        return True
    return bool(NRRD_SPACES.fullmatch(re.sub("[ _-]", "", fields.get("space", ""))))


def _parse_units(fields: dict[str, str]) -> np.ndarray:
    """Return the length in mm of the unit of each world axis. ITK ignores both formats' fields for it."""
    names = re.findall('"(.*?)"', fields.get("spaceunits", ""))[:3] or [fields.get("distanceunits", "")] * 3
    symbols = [name.strip().replace("metre", "meter").removesuffix("s") for name in names]
    symbols = [UNIT_ALIASES.get(symbol, symbol) for symbol in symbols]
    if not LENGTH_UNITS.keys() >= set(symbols):
        raise InputError(
            f"its space units are {str(names)[:80]}, expected one of {', '.join(LENGTH_UNITS)}. Correct the header."
        )
    return np.array([LENGTH_UNITS[symbol] for symbol in symbols])


def _decompress_metaimage(path: Path, header: bytes, voxels: np.ndarray) -> np.ndarray:
    """A compressed MetaImage's voxels. ITK would hold the whole file beside them, and ignore a failed checksum."""
    (source,) = re.finditer(rb"ElementDataFile\s*=\s*(.*?)\s*?\n", header + b"\n")
    local = source[1].upper() == b"LOCAL"
    stream, buffer, byte_count = isal_zlib.decompressobj(), voxels.reshape(-1).view(np.uint8).data, 0
    with (path if local else path.parent / source[1].decode()).open("rb") as file:
        file.seek(source.end() if local else 0)
        while not stream.eof and (chunk := file.read(2**14)):  # A blank mask inflates a thousandfold.
            inflated = stream.decompress(chunk)
            buffer[byte_count : byte_count + len(inflated)] = inflated
            byte_count += len(inflated)
    if byte_count < len(buffer) or not stream.eof:
        raise EOFError("it ends before its last voxel")
    big_endian = re.search(rb"ByteOrderMSB\s*=\s*[Tt1]", header[: source.start()])
    return voxels.byteswap(inplace=True) if big_endian else voxels
