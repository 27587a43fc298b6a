"""Decodes JPEG, PNG, BMP, WebP and TIFF. The file's signature selects the decoder, whatever its extension."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...errors import InputError
from ..orientation import ORIENTATION_TAG, TIFF_REMAINING_ORIENTATION, apply_orientation
from ..paths import FORMAT_NAMES, is_tiff
from ..pixel_size import TIFF_RESOLUTION_UNITS, convert_density
from ..rasters import SIZE_LIMIT_ADVICE, Raster, validate_image_size

PNG_BIT_DEPTH_OFFSET = 24


def decode_raster(path: Path) -> Raster:
    if not is_tiff(path):
        return _decode_with_pillow(path)
    import tifffile

    from .tiff import decode_tiff, read_pixel_size

    raster = decode_tiff(path) or _decode_with_pillow(path)
    with tifffile.TiffFile(path) as tiff:
        return replace(raster, pixel_size=read_pixel_size(tiff))


def _decode_with_pillow(path: Path) -> Raster:
    with path.open("rb") as file:
        header = file.read(32)
        try:
            image = Image.open(file, formats=["JPEG", "PNG", "BMP", "WEBP", "TIFF"])
        except Image.DecompressionBombError:
            raise InputError(f"the header claims a size {SIZE_LIMIT_ADVICE}") from None
        except UnidentifiedImageError:
            raise InputError(f"it is damaged, or not {FORMAT_NAMES['picture']}. Export it again.") from None
        validate_image_size(*image.size)
        if image.format == "WEBP" and getattr(image, "is_animated", False):
            raise InputError("it is an animation, expected one image. Save each frame as a separate file.")
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        pixel_size = None if image.format == "TIFF" else _read_pixel_size(image)
        # Pillow keeps only the high byte of 16-bit PNG, except for opaque grey.
        is_16_bit_png = image.format == "PNG" and header[PNG_BIT_DEPTH_OFFSET] == 16
        if is_16_bit_png and (image.mode != "I;16" or image.has_transparency_data):
            raster = _decode_16_bit_png(path, orientation)
        else:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            raster = _convert_pillow_image(image)
    if image.format == "TIFF":
        orientation = TIFF_REMAINING_ORIENTATION.get(orientation, 1)
    return replace(
        raster,
        icc_profile=image.info.get("icc_profile"),
        lossy=_is_lossy(image, path),
        orientation=orientation,
        pixel_size=pixel_size,
    )


def _read_pixel_size(image: Image.Image) -> float | None:
    """Read JFIF's density, PNG's pHYs or BMP's header, or else EXIF's resolution."""
    if image.info.get("jfif_unit") in (1, 2):
        density = *image.info["jfif_density"], TIFF_RESOLUTION_UNITS[image.info["jfif_unit"] + 1]
    elif image.format in ("PNG", "BMP") and "dpi" in image.info:
        density = *image.info["dpi"], "in"
    else:
        exif = image.getexif()
        unit = TIFF_RESOLUTION_UNITS.get(exif.get(ExifTags.Base.ResolutionUnit, 2), "")
        density = exif.get(ExifTags.Base.XResolution), exif.get(ExifTags.Base.YResolution), unit
    return convert_density(density[0], density[1], density[2])


def _convert_pillow_image(image: Image.Image) -> Raster:
    alpha = np.asarray(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    image.info.pop("transparency", None)
    if image.mode == "1":
        return Raster(np.asarray(image.convert("L")) // 255, alpha, bit_depth=1)
    if image.mode == "P":
        colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        return Raster(np.array(image), alpha, np.pad(colours, ((0, 256 - len(colours)), (0, 0))))
    if image.mode not in ("L", "I;16", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    return Raster(np.array(image), alpha)


def _decode_16_bit_png(path: Path, orientation: int) -> Raster:
    import imagecodecs

    channels = apply_orientation(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())), orientation)
    alpha = channels[..., -1] if channels.shape[2] in (2, 4) else None
    return Raster(channels[..., :3] if channels.shape[2] >= 3 else channels[..., 0], alpha)


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # The chunk of a lossless bitstream.
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
