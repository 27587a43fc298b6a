"""Reads parts of a whole-slide image (SVS, NDPI, OME or plain TIFF) from its tiles, at any pyramid level."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from ...errors import InputError
from ...utils.hashing import compute_file_hash
from ..orientation import ORIENTATION_TAG
from ..paths import SLIDE_EXTENSIONS, get_extension
from ..rasters import convert_raster_to_image, infer_bit_depth
from ..regions import Region
from ..validation import MAX_PIXELS, format_shape, wrap_read_errors
from .tiff import DECODED_PHOTOMETRICS, count_colours, create_raster, find_rgb_order, read_bit_depth, read_pixel_size

CHUNK_SIZE = 2048  # The height and width in level pixels that are converted at a time.
MAX_SEGMENT_PIXELS = 2**25  # A larger tile or strip cannot be decoded in bounded memory.
MAX_ASSOCIATED_PIXELS = 25_000_000  # A larger image beside the first is no label or macro image.
MAX_WHOLE_TILED_PIXELS = 25_000_000  # A larger tiled TIFF is a slide, even without a pyramid.
BIT_DEPTH_SAMPLE_COUNT = 32
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
YCBCR_DECODING_COMPRESSIONS = (*JPEG_COMPRESSIONS, COMPRESSION.APERIO_JP2000_YCBC)


class Level(NamedTuple):
    """A pyramid level: one page, or the red, green and blue pages."""

    downsample: int
    pages: list[Any]  # of tifffile.TiffPage and TiffFrame

    @property
    def keyframe(self) -> tifffile.TiffPage:
        return self.pages[0].keyframe

    @property
    def bounds(self) -> Region:
        return Region(0, 0, self.keyframe.imagewidth, self.keyframe.imagelength)

    @property
    def segment_shape(self) -> tuple[int, int]:
        """The height and width of a tile or strip."""
        page = self.keyframe
        return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)

    @property
    def segment_count(self) -> int:
        return math.prod(-(-size // step) for size, step in zip(self.bounds.shape, self.segment_shape, strict=True))


class Segment(NamedTuple):
    """The encoded planes of one tile or strip. `position` counts tiles row by row."""

    position: int
    planes: tuple[bytes, ...]


class Slide:
    """An open slide. `shape` is the full-resolution (H, W), and `pixel_size` its µm per pixel, or None."""

    def __init__(self, path: Path, tiff: tifffile.TiffFile) -> None:
        self.path, self._tiff = path, tiff
        self.levels = list_levels(tiff)
        self.shape = self.levels[0].bounds.shape
        self.pixel_size = read_pixel_size(tiff)

    def select_downsample(self, maximum: float) -> int:
        """Return the largest factor up to `maximum` that is a level's, times a power of two."""
        factor = max((level.downsample for level in self.levels if level.downsample <= maximum), default=1)
        return factor * 2 ** int(math.log2(max(maximum / factor, 1)))

    def read_region(self, region: Region, downsample: int = 1) -> np.ndarray:
        """Return uint8 sRGB of `region`, on the grid that is `downsample` times coarser than full resolution."""
        level = next(level for level in reversed(self.levels) if downsample % level.downsample == 0)
        reduction = downsample // level.downsample
        pixels = np.full((*region.shape, 3), 255, np.uint8)
        # A strip is decoded whole, so its chunks are as wide as the region.
        width = CHUNK_SIZE if level.keyframe.is_tiled else max(level.bounds.right, CHUNK_SIZE)
        height = max(CHUNK_SIZE**2 // width, level.segment_shape[0])
        available = region.intersect(level.bounds.downsample(reduction))
        with wrap_read_errors(self.path):
            for chunk in available.split(-(-height // reduction), -(-width // reduction)):
                source = chunk.upsample(reduction).intersect(level.bounds)
                pixels[chunk.get_slices(region)] = self._read_chunk(level, source, reduction)
        if available.area:  # A level whose size was rounded down lacks the last row or column.
            height, width = available.shape
            pixels[height:] = pixels[height - 1]
            pixels[:, width:] = pixels[:, width - 1 : width]
        return pixels

    def compute_content_hash(self) -> str:
        """Hash the coarsest level and the sizes of all tiles, which tells slides apart without reading them whole."""
        if len(self.levels) == 1:
            return compute_file_hash(self.path)
        digest = hashlib.sha256(ascii([self._tiff.filehandle.size, self.shape, self.pixel_size]).encode())
        for page in self.levels[0].pages:
            digest.update(np.array(page.databytecounts, "<u8"))
        for position in range(self.levels[-1].segment_count):
            digest.update(b"".join(self._read_segment(self.levels[-1], position).planes))
        return digest.hexdigest()

    def _read_chunk(self, level: Level, chunk: Region, reduction: int) -> np.ndarray:
        """Return the reduced pixels, or one pixel for a chunk of one colour."""
        height, width = level.segment_shape
        parts, column_count = list(chunk.split(height, width)), -(-level.bounds.right // width)
        segments = [self._read_segment(level, part.top // height * column_count + part.left // width) for part in parts]
        if all(segment.planes == segments[0].planes for segment in segments):
            if not any(segments[0].planes):
                return np.full(3, 255, np.uint8)
            channels = self._decode_segment(level, segments[0])
            if (channels[1:] == channels[:-1]).all() and (channels[0] == channels[0, 0]).all():
                return self._convert_channels(channels[:1, :1])
        page = level.keyframe
        channels = np.zeros((*chunk.shape, len(level.pages) * page.samplesperpixel), page.dtype)
        for part, segment in zip(parts, segments, strict=True):
            if any(segment.planes):
                origin = Region(part.left - part.left % width, part.top - part.top % height, 0, 0)
                channels[part.get_slices(chunk)] = self._decode_segment(level, segment)[part.get_slices(origin)]
        pixels = self._convert_channels(channels)
        for part, segment in zip(parts, segments, strict=True):
            if not any(segment.planes):  # The scanner skipped this tile.
                pixels[part.get_slices(chunk)] = 255
        return pixels if reduction == 1 else np.asarray(Image.fromarray(pixels).reduce(reduction))

    def _read_segment(self, level: Level, position: int) -> Segment:
        file, planes = self._tiff.filehandle, []
        for page in level.pages:
            for index in range(position, len(page.dataoffsets), level.segment_count):
                file.seek(page.dataoffsets[index])
                planes.append(file.read(page.databytecounts[index]) if page.dataoffsets[index] else b"")
        return Segment(position, tuple(planes))

    def _decode_segment(self, level: Level, segment: Segment) -> np.ndarray:
        """Return the stored values as (H, W, channels)."""
        keyframe, planes = level.keyframe, []
        for index, data in enumerate(segment.planes):
            page = level.pages[index % len(level.pages)]
            values, _, shape = keyframe.decode(
                data or None,
                segment.position,
                jpegtables=page.jpegtables,
                jpegheader=keyframe.jpegheader,
                _fullsize=True,
            )
            if values is not None and keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC and is_plain_ycbcr(data):
                values = np.asarray(Image.frombytes("YCbCr", shape[2:0:-1], values.tobytes()).convert("RGB"))[None]
            planes.append(np.zeros(shape[1:], keyframe.dtype) if values is None else values[0])
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def _convert_channels(self, channels: np.ndarray) -> np.ndarray:
        raster = create_raster(self._tiff, channels)
        if raster.samples.dtype != np.uint8 and raster.palette is None:
            samples = (raster.samples >> (self._bit_depth - 8)).clip(0, 255).astype(np.uint8)
            raster = replace(raster, samples=samples, bit_depth=8)
        return convert_raster_to_image(raster).pixels

    @cached_property
    def _bit_depth(self) -> int:
        """One depth for all tiles, from the largest tiles of the coarsest level and from evenly spaced ones."""
        level = self.levels[-1]
        sizes = np.array(level.pages[0].databytecounts[: level.segment_count])
        positions = np.flatnonzero(sizes)
        positions = positions[:: -(-len(positions) // BIT_DEPTH_SAMPLE_COUNT) or 1]
        values = [
            np.unique(create_raster(self._tiff, self._decode_segment(level, self._read_segment(level, index))).samples)
            for index in {*positions.tolist(), *sizes.argsort()[-BIT_DEPTH_SAMPLE_COUNT:].tolist()}
        ]
        return infer_bit_depth(np.concatenate(values), read_bit_depth(self._tiff))


def is_plain_ycbcr(codestream: bytes) -> bool:
    """Return whether an Aperio JPEG 2000 tile has neither subsampled chroma nor a colour transform.

    Those are the decoder's only signs of YCbCr, so it does not convert such a tile.
    """
    is_unsampled = codestream.startswith(b"\xff\x4f\xff\x51") and codestream[40:51] == b"\0\3" + b"\7\1\1" * 3
    return is_unsampled and codestream[codestream.index(b"\xff\x52", 51) + 8] == 0  # The COD marker's MCT flag.


def list_levels(tiff: tifffile.TiffFile) -> list[Level]:
    """Return the first image and its reductions by whole factors, finest first. Raise if it cannot be read in parts."""
    if not tiff.pages:
        raise EOFError("it has no readable page")
    first = tiff.series[0]
    is_channel_stack = first.axes in ("CYX", "SYX") and first.shape[0] == len(first) == 3
    if (len(first) > 1 and not is_channel_stack) or first.keyframe.imagedepth > 1:
        raise InputError(
            f"it is a stack ({first.axes} {format_shape(first.shape)}), expected one brightfield image. "
            "Export one focal plane as RGB."
        )
    order = find_rgb_order(tiff) if is_channel_stack else [0]
    height, width = first.keyframe.imagelength, first.keyframe.imagewidth
    levels = [Level(1, [first[index] for index in order])]
    validate_level(levels[0], tiff)
    for series in tiff.series:
        for candidate in series.levels[series is first :]:
            page = candidate.keyframe
            factor = width / page.imagewidth
            is_reduction = factor > 1.2 and math.isclose(height / page.imagelength, factor, rel_tol=0.05)
            area = page.imagewidth * page.imagelength
            if series is not first and not is_reduction and (area > MAX_ASSOCIATED_PIXELS or factor == 1):
                raise InputError(
                    f"it holds several images ({width}x{height} and {page.imagewidth}x{page.imagelength}), expected "
                    "one. Export each scan region as a separate file."
                )
            factor = round(factor)
            is_aligned = (
                factor > 1 and max(abs(width / factor - page.imagewidth), abs(height / factor - page.imagelength)) <= 1
            )
            is_level = series is first or (series.kind == "generic" and page.is_tiled)
            has_same_samples = (page.dtype, page.samplesperpixel) == (first.dtype, first.keyframe.samplesperpixel)
            if is_aligned and is_level and has_same_samples and len(candidate) == len(first):
                level = Level(factor, [candidate[index] for index in order])
                if math.prod(level.segment_shape) <= MAX_SEGMENT_PIXELS:
                    validate_level(level, tiff)
                    levels.append(level)
    return sorted(levels, key=lambda level: level.downsample)


def validate_level(level: Level, tiff: tifffile.TiffFile) -> None:
    page = level.keyframe
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression in YCBCR_DECODING_COMPRESSIONS
    if page.photometric not in DECODED_PHOTOMETRICS and not is_ycbcr:
        raise InputError(f"its photometric interpretation is {page.photometric!r}, expected RGB. Export it as RGB.")
    count_colours(page)
    if page.dtype not in (np.uint8, np.uint16):
        raise InputError(f"its pixels are {page.dtype}. Export it as unsigned integers of 8 or 16 bits.")
    if math.prod(level.segment_shape) > MAX_SEGMENT_PIXELS:
        raise InputError(
            f"its {page.imagewidth}x{page.imagelength} pixels are stored in strips or tiles of "
            f"{format_shape(level.segment_shape[::-1])}, too large to read in parts. Export it as a tiled TIFF."
        )
    for frame in level.pages:
        if frame is None or frame.parent is not tiff:
            raise InputError("its channels are stored in several files. Export it as one RGB file.")
        if len(frame.dataoffsets) != level.segment_count * page.shaped[0]:
            raise EOFError(f"{len(frame.dataoffsets)} tiles do not cover {page.imagewidth}x{page.imagelength} pixels")
        if np.add(frame.dataoffsets, frame.databytecounts).max() > tiff.filehandle.size:
            raise EOFError("its tiles extend past the end of the file")


@contextmanager
def open_slide(path: Path) -> Iterator[Slide]:
    with wrap_read_errors(path):
        tiff = tifffile.TiffFile(path)
    with tiff:
        with wrap_read_errors(path):
            slide = Slide(path, tiff)
        yield slide


def classify_tiff(path: Path) -> tuple[bool, bool]:
    """Return whether a TIFF is a slide, and whether it is an ordinary image. A small pyramid is both."""
    with wrap_read_errors(path), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        pixel_count = page.imagewidth * page.imagelength
        if pixel_count > MAX_PIXELS or get_extension(path) in SLIDE_EXTENSIONS:
            return True, False
        if page.tags.valueof(ORIENTATION_TAG, 1) != 1:
            return False, True
        try:
            level_count = len(list_levels(tiff))
        except InputError:  # It is of a kind that only the reader of whole images handles.
            return False, True
        return level_count > 1 or (page.is_tiled and pixel_count > MAX_WHOLE_TILED_PIXELS), True
