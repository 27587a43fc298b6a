"""The stored values of DICOM frames, decoded one frame at a time into a volume."""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import encaps, uid

from ...errors import InputError
from ...utils.cpu_count import get_usable_cpu_count
from ..validation import wrap_read_errors

PIXEL_DATA = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")  # The tag, in each byte order.
MAX_THREADS = 8
JPEG_END_MARKER = b"\xff\xd9"  # In JPEG, JPEG-LS and JPEG 2000 alike.
COMPRESSED_SYNTAXES = (
    uid.RLELossless,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
)


@dataclass(frozen=True)
class PixelData:
    """The location and encoding of a file's pixel data. `padding_range` is inclusive, in stored values."""

    path: Path
    syntax: uid.UID
    offset: int
    frames: int
    rows: int
    columns: int
    dtype: np.dtype
    bits: int
    padding_range: tuple[int, int] | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns


def locate_pixels(path: Path, header: pydicom.Dataset, file: BinaryIO) -> PixelData | None:
    """`file` is positioned where reading `header` stopped, which is at the pixel data if there are any."""
    syntax = header.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
    start, element = file.tell(), file.read(8)
    if "Rows" not in header or (element[:4] not in PIXEL_DATA and syntax != uid.DeflatedExplicitVRLittleEndian):
        return None
    if header.BitsAllocated not in (8, 16, 32):  # Such as a segmentation's single bits.
        return None
    offset = start + (12 if element[4:6] in (b"OB", b"OW", b"UN") else 8)
    dtype = np.dtype(f"{'i' if header.get('PixelRepresentation') else 'u'}{header.BitsAllocated // 8}")
    frames, bits = int(header.get("NumberOfFrames") or 1), header.get("BitsStored") or header.BitsAllocated
    padding_range = _read_padding_range(header, dtype, bits)
    return PixelData(path, syntax, offset, frames, header.Rows, header.Columns, dtype, bits, padding_range)


def _read_padding_range(header: pydicom.Dataset, dtype: np.dtype, bits: int) -> tuple[int, int] | None:
    """The limits are cast like pixels, since files often store them with the wrong signedness."""
    value, limit = header.get("PixelPaddingValue"), header.get("PixelPaddingRangeLimit")
    if not isinstance(value, int):
        return None
    limits = _drop_unused_bits(np.array([value, limit if isinstance(limit, int) else value]).astype(dtype), bits)
    return int(limits.min()), int(limits.max())


def _drop_unused_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """The bits above `bits` may hold an overlay, and lack the sign."""
    unused = 8 * values.itemsize - bits
    return (values << unused) >> unused if unused else values


def read_frames(frames: list[tuple[PixelData, int]], voxels: np.ndarray) -> None:
    """Fill `voxels[i]` with frame `frames[i]`. Files are read in threads, since decompression dominates."""
    slice_indices: dict[PixelData, dict[int, int]] = defaultdict(dict)
    for index, (pixels, frame) in enumerate(frames):
        slice_indices[pixels][frame] = index

    def read_file(pixels: PixelData) -> None:
        with wrap_read_errors(pixels.path):
            for frame, values in zip(range(pixels.frames), _iterate_frames(pixels), strict=True):
                if frame in slice_indices[pixels]:
                    values = values.astype(pixels.dtype, copy=False).reshape(voxels.shape[1:])
                    voxels[slice_indices[pixels][frame]] = _drop_unused_bits(values, pixels.bits)

    with ThreadPoolExecutor(min(get_usable_cpu_count(), MAX_THREADS)) as pool:
        list(pool.map(read_file, slice_indices))


def _iterate_frames(pixels: PixelData) -> Iterator[np.ndarray]:
    if not pixels.syntax.is_transfer_syntax or (
        pixels.syntax.is_compressed and pixels.syntax not in COMPRESSED_SYNTAXES
    ):
        raise InputError(f"its transfer syntax ({pixels.syntax}) is not supported. Export it uncompressed.")
    if pixels.syntax.is_deflated:
        yield from pydicom.dcmread(pixels.path).pixel_array.reshape(-1, *pixels.shape)
    elif pixels.syntax.is_compressed:
        # pydicom 3 renamed the function, and MONAI Label needs pydicom 2.
        generate_frames = getattr(encaps, "generate_frames", None)
        data = pydicom.dcmread(pixels.path, specific_tags=["PixelData"], force=True).PixelData
        for frame in (
            generate_frames(data, number_of_frames=pixels.frames)
            if generate_frames
            else encaps.generate_pixel_data_frame(data, pixels.frames)
        ):
            yield _decompress_frame(frame, pixels)
    else:
        dtype = pixels.dtype.newbyteorder("<" if pixels.syntax.is_little_endian else ">")
        with pixels.path.open("rb") as file:
            file.seek(pixels.offset)
            for _ in range(pixels.frames):
                if len(data := file.read(size := math.prod(pixels.shape) * dtype.itemsize)) < size:
                    raise EOFError("it ends before its last pixel")
                yield np.frombuffer(data, dtype)


def _decompress_frame(frame: bytes, pixels: PixelData) -> np.ndarray:
    import imagecodecs

    if pixels.syntax == uid.RLELossless:
        return np.frombuffer(imagecodecs.dicomrle_decode(frame, pixels.dtype), pixels.dtype)
    if JPEG_END_MARKER not in frame:  # The decoders would fill in the missing pixels.
        raise EOFError("it ends before its last pixel")
    if pixels.syntax in uid.JPEGTransferSyntaxes:
        return imagecodecs.jpeg8_decode(frame)
    if pixels.syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(frame)
    return imagecodecs.jpeg2k_decode(frame)
