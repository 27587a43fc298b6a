"""A decoded 2D file before interpretation, and its conversion to 8-bit sRGB."""

import io
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from ..errors import InputError
from .orientation import OrientedImage
from .validation import MAX_PIXELS

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
OPAQUE_ALPHA = 250  # Palette quantizers leave alpha values just below 255 in opaque images.
SIZE_LIMIT_ADVICE = (
    f"over the limit of {MAX_PIXELS // 10**6} megapixels for an image in memory. If the file is intact, crop or "
    "downscale it. A whole slide (SVS, NDPI or tiled TIFF) needs `edgeseg predict` with a histology bundle."
)


@dataclass(frozen=True, eq=False)
class Raster:
    """The stored values of a 2D file, on its displayed grid. Images and masks interpret them differently."""

    samples: np.ndarray  # Grey or palette indices (H, W), RGB (H, W, 3) or CMYK (H, W, 4).
    alpha: np.ndarray | None = None  # (H, W), not premultiplied.
    palette: np.ndarray | None = None  # uint8 (N, 3).
    bit_depth: int | None = None  # The significant bits of `samples`, if the file declares them.
    icc_profile: bytes | None = None
    min_is_white: bool = False
    from_array: bool = False  # The writer stores arrays verbatim, so `min_is_white` only affects the display.
    lossy: bool = False
    orientation: int = 1  # As in OrientedImage.
    pixel_size: float | None = None  # In µm.


def validate_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"the header claims {width}x{height} pixels, {SIZE_LIMIT_ADVICE}")


def convert_raster_to_image(raster: Raster) -> OrientedImage:
    """Return 8-bit sRGB, with transparent areas composited on white, the background of a brightfield slide."""
    if raster.palette is not None:
        pixels = raster.palette[raster.samples]
    else:
        pixels = scale_to_uint8(raster.samples, raster.bit_depth)
    pixels = convert_to_srgb(255 - pixels if raster.min_is_white else pixels, raster.icc_profile)
    if raster.alpha is not None and (alpha := scale_to_uint8(raster.alpha)).min() < OPAQUE_ALPHA:
        canvas = Image.new("RGB", alpha.shape[::-1], "white")
        canvas.paste(Image.fromarray(pixels), mask=Image.fromarray(alpha))
        pixels = np.asarray(canvas)
    return OrientedImage(np.require(pixels, requirements=["C", "W"]), raster.pixel_size, raster.orientation)


def scale_to_uint8(values: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Return the top 8 significant bits. Cameras store 8 to 16 bits in a 16-bit file, and seldom declare how many."""
    if bit_depth is not None and bit_depth < 8:
        return (values.astype(np.uint16) * 255 // (2**bit_depth - 1)).astype(np.uint8)
    if values.dtype == np.uint8:
        return values
    return (values >> (infer_bit_depth(values, bit_depth) - 8)).astype(np.uint8)


def infer_bit_depth(values: np.ndarray, bit_depth: int | None = None) -> int:
    """Return the declared `bit_depth` if it is below 16 and holds `values`, and else the depth that they suggest."""
    if values.dtype.kind not in "iu" or values.min() < 0 or values.max() > 65535:
        raise InputError(
            f"its pixels are floating point, negative or over 16 bits ({values.dtype}, {values.min():g} to "
            f"{values.max():g}). Export it as unsigned integers of 8 or 16 bits."
        )
    maximum = int(values.max())
    if bit_depth is None or bit_depth >= 16 or maximum >= 2**bit_depth:
        bit_depth = next(depth for depth in SENSOR_BIT_DEPTHS if maximum < 2**depth)
        # Dark 8-bit data that was scaled to 16 bits has a low maximum too. 10-bit levels 256 and 512 are no evidence.
        if 10 < bit_depth < 16 and not ((values % 256).any() and (values % 257).any()):
            bit_depth = 16
    return bit_depth


def convert_to_srgb(pixels: np.ndarray, icc_profile: bytes | None = None) -> np.ndarray:
    """Return uint8 grey, RGB or CMYK `pixels` as sRGB (H, W, 3)."""
    mode = "L" if pixels.ndim == 2 else {3: "RGB", 4: "CMYK"}[pixels.shape[2]]
    transform = _build_srgb_transform(icc_profile, mode) if icc_profile else None
    if mode == "RGB" and transform is None:
        return pixels
    image = _convert_to_pillow(pixels, mode)
    return np.asarray(image.convert("RGB") if transform is None else transform.point(image))


@lru_cache(maxsize=1)  # A slide is converted in many parts.
def _build_srgb_transform(icc_profile: bytes, mode: str) -> Image.ImagePointHandler | None:
    """Return None for a profile that equals sRGB up to rounding, or that viewers ignore as invalid for `mode`."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    channel_count = Image.getmodebands(mode)
    levels = np.indices([6] * channel_count, np.uint8).reshape(channel_count, 1, -1).T * np.uint8(51)
    probe = _convert_to_pillow(levels, mode)
    error = np.asarray(transform.point(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(error).max() > 1 else None


def _convert_to_pillow(pixels: np.ndarray, mode: str) -> Image.Image:
    return Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
