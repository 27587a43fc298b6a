"""Decodes grey, palette and RGB TIFF of any sample type with tifffile, which returns the stored values."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ...errors import InputError
from ..orientation import ORIENTATION_TAG, TIFF_REMAINING_ORIENTATION, apply_orientation
from ..pixel_size import TIFF_RESOLUTION_UNITS, convert_density, convert_to_micrometres, resolve_pixel_size
from ..rasters import Raster, scale_to_uint8, validate_image_size
from ..validation import format_shape, wrap_read_errors

DECODED_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
LOSSY_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
MAX_SAMPLE_COUNT = 8
CHANNEL_NAMES = {"red": 0, "r": 0, "green": 1, "g": 1, "blue": 2, "b": 2}
OME_CHANNEL_COLOURS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}
APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*([\d.,]+)")


def decode_tiff(path: Path) -> Raster | None:
    """Decode the first page, or three channel pages. Return None for CMYK, YCbCr and Lab, which Pillow converts."""
    with tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise EOFError("it has no readable page")
        page = tiff.pages.first
        validate_image_size(page.imagewidth, page.imagelength)
        is_stack = _is_stack(tiff)
        if not is_stack and page.photometric not in DECODED_PHOTOMETRICS:
            return None
        orientation = page.tags.valueof(ORIENTATION_TAG, 1)
        channels = _decode_channel_pages(tiff) if is_stack else _decode_page(page)
        raster = create_raster(tiff, apply_orientation(channels, orientation))
        return replace(raster, orientation=TIFF_REMAINING_ORIENTATION.get(orientation, 1))


def create_raster(tiff: tifffile.TiffFile, channels: np.ndarray) -> Raster:
    """Interpret (H, W, C) stored values of the first page, or of three channel pages in RGB order."""
    page = tiff.pages.first
    samples, alpha = _split_alpha(page, channels) if channels.shape[2] == page.samplesperpixel else (channels, None)
    return Raster(
        samples,
        alpha,
        palette=_read_palette(page) if samples.ndim == 2 else None,
        bit_depth=read_bit_depth(tiff),
        icc_profile=page.tags.valueof("InterColorProfile"),
        min_is_white=page.photometric == PHOTOMETRIC.MINISWHITE,
        from_array=tiff.is_shaped or tiff.is_imagej or tiff.is_ome or page.software.startswith("tifffile"),
        lossy=page.compression in LOSSY_COMPRESSIONS,
    )


def read_pixel_size(tiff: tifffile.TiffFile) -> float | None:
    """Return the first page's µm per pixel, from OME, Aperio or ImageJ metadata, or else from its resolution tags."""
    page = tiff.pages.first
    with suppress(ElementTree.ParseError):
        for pixels in _find_ome_elements(tiff, "Pixels")[:1]:
            if width := pixels.get("PhysicalSizeX"):
                unit = pixels.get("PhysicalSizeXUnit", "um")
                height = pixels.get("PhysicalSizeY"), pixels.get("PhysicalSizeYUnit", "um")
                sizes = (width, unit), height if height[0] else (width, unit)
                return resolve_pixel_size(*(convert_to_micrometres(*size) for size in sizes))
    if match := APERIO_MPP.search(page.description):
        size = convert_to_micrometres(match[1].replace(",", "."), "um")
        return resolve_pixel_size(size, size)
    if "XResolution" not in page.tags or "YResolution" not in page.tags:
        return None
    densities = [page.tags[name].value for name in ("XResolution", "YResolution")]
    x_density, y_density = (
        value[0] / value[1] if isinstance(value, tuple) and value[1] else value for value in densities
    )
    if imagej_unit := (tiff.imagej_metadata or {}).get("unit"):
        return convert_density(x_density, y_density, str(imagej_unit), is_calibration=True)
    return convert_density(x_density, y_density, TIFF_RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit", 2), ""))


def is_greyscale(path: Path) -> bool:
    with wrap_read_errors(path), tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.samplesperpixel == 1 and not _is_stack(tiff)


def has_several_pages(path: Path) -> bool:
    with wrap_read_errors(path), tifffile.TiffFile(path) as tiff:
        return _is_stack(tiff)


def _is_stack(tiff: tifffile.TiffFile) -> bool:
    """A smaller second page is a thumbnail or a pyramid level, and does not count."""
    page = tiff.pages.first
    return page.imagedepth > 1 or any(other.shaped[2:4] == page.shaped[2:4] for other in tiff.pages[1:2])


def count_colours(page: tifffile.TiffPage) -> int:
    """Return 1 for grey or palette pixels, and 3 for colour. Raise for other channel counts."""
    sample_count = page.samplesperpixel
    has_alpha = _get_alpha_type(page) != EXTRASAMPLE.UNSPECIFIED
    colour_count = 3 if page.photometric == PHOTOMETRIC.RGB else sample_count - has_alpha
    if colour_count not in (1, 3) or sample_count > MAX_SAMPLE_COUNT:
        raise InputError(f"it has {sample_count} channels, expected grey or RGB. Export it as RGB.")
    return colour_count


def _get_alpha_type(page: tifffile.TiffPage) -> int:
    return page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED


def _decode_page(page: tifffile.TiffPage) -> np.ndarray:
    count_colours(page)  # Before the channels are allocated.
    channels = np.moveaxis(page.asarray().reshape(page.shaped), 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    return channels.astype(np.uint8) if channels.dtype == bool else channels


def _split_alpha(page: tifffile.TiffPage, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the colour samples, and the alpha channel if there is one."""
    colour_count, alpha_type = count_colours(page), _get_alpha_type(page)
    has_alpha = alpha_type != EXTRASAMPLE.UNSPECIFIED
    samples, alpha = channels[..., :colour_count], channels[..., -1] if has_alpha else None
    if alpha is not None and alpha_type == EXTRASAMPLE.ASSOCALPHA and samples.dtype.kind == "u":
        opacity = np.maximum(scale_to_uint8(alpha), 1)[..., None] / np.float32(255)
        samples = np.rint(samples / opacity).clip(0, np.iinfo(samples.dtype).max).astype(samples.dtype)
    return samples if colour_count == 3 else samples[..., 0], alpha


def _decode_channel_pages(tiff: tifffile.TiffFile) -> np.ndarray:
    series = tiff.series[0]
    if series.axes not in ("CYX", "SYX") or series.shape[0] != 3 or len(series) != 3:
        raise InputError(
            f"it is a stack of several pages ({series.axes} {format_shape(series.shape)}), expected one image or "
            "three channel pages (CYX). Export it as RGB, or save each page as a separate file."
        )
    return np.moveaxis(series.asarray()[find_rgb_order(tiff)], 0, 2)


def find_rgb_order(tiff: tifffile.TiffFile) -> list[int]:
    """Return the page indices of red, green and blue, by OME's channel names or colours, or ImageJ's LUTs."""
    channels = [element.attrib for element in _find_ome_elements(tiff, "Channel")[:3]]
    candidates = (
        [CHANNEL_NAMES.get(channel.get("Name", "").strip().lower()) for channel in channels],
        [OME_CHANNEL_COLOURS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF) for channel in channels],
        [int(lut[:, -1].argmax()) for lut in (tiff.imagej_metadata or {}).get("LUTs", [])],
    )
    colours = next((colours for colours in candidates if set(colours) == {0, 1, 2}), [0, 1, 2])
    return [colours.index(colour) for colour in range(3)]


def _find_ome_elements(tiff: tifffile.TiffFile, name: str) -> list[ElementTree.Element]:
    return ElementTree.fromstring(tiff.ome_metadata).findall(f".//{{*}}{name}") if tiff.ome_metadata else []


def read_bit_depth(tiff: tifffile.TiffFile) -> int:
    page = tiff.pages.first
    stored_depth = int(np.max(page.bitspersample))
    if stored_depth != 16:
        return stored_depth
    declared = [int(element.get("SignificantBits", 16)) for element in _find_ome_elements(tiff, "Pixels")[:1]]
    declared.append(int(np.max(page.tags.valueof("MaxSampleValue", 65535))).bit_length())
    return min((depth for depth in declared if depth in (10, 12, 14)), default=16)


def _read_palette(page: tifffile.TiffPage) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
