"""Turns a file's resolution metadata into µm per pixel, and rejects the values that are no physical calibration."""

import logging
import math
from typing import Any

from .images import LENGTH_UNITS

logger = logging.getLogger(__name__)
UNIT_ALIASES = {
    "µm": "um", "μm": "um", "\\u00b5m": "um", "micron": "um", "micrometer": "um", "micrometre": "um",
    "nanometer": "nm", "nanometre": "nm", "millimeter": "mm", "millimetre": "mm", "centimeter": "cm",
    "centimetre": "cm", "meter": "m", "metre": "m", "inch": "in", "inche": "in",
}  # fmt: skip
TIFF_RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}  # EXIF uses the same codes.
# Screens, printers, cameras and flatbed scanners, in dpi. Converters copy them into OME and ImageJ metadata too.
PRINT_RESOLUTIONS = (
    72, 75, 90, 96, 100, 120, 144, 150, 180, 192, 200, 220, 240, 250, 300, 330, 350, 360, 400, 500, 600, 720, 800,
    900, 1000, 1200, 1440, 1500, 1600, 1800, 2000, 2400, 2880, 3200, 3600, 4800, 5760, 7200, 9600,
)  # fmt: skip
PRINT_RESOLUTION_TOLERANCE = 5e-4  # PNG rounds to whole pixels per metre.
# Some programs write these numbers of dpi under another unit.
MISLABELLED_RESOLUTIONS = (72, 96, 150, 300, 600, 1200)
MIN_PIXEL_SIZE = 0.01  # µm
MAX_PIXEL_SIZE = 999  # µm. 1 mm is the default of ITK and of DICOM writers.
MAX_DENSITY_PIXEL_SIZE = 20  # µm. A coarser density tag is for printing, whatever its value.
MAX_ASPECT_RATIO = 1.03


def convert_to_micrometres(length: Any, unit: str) -> float:
    """Return NaN if `length` is no number, or `unit` no unit of length."""
    name = unit.strip().lower().removesuffix("s")
    try:
        return float(length) * LENGTH_UNITS[UNIT_ALIASES.get(name, name)] * 1000
    except (KeyError, TypeError, ValueError):
        return math.nan


def resolve_pixel_size(width: float, height: float) -> float | None:
    """Return the size of a pixel of `width` x `height` µm, or None if it is a default, for printing, or not square."""
    if not all(MIN_PIXEL_SIZE <= size <= MAX_PIXEL_SIZE for size in (width, height)):
        return None
    resolution = convert_to_micrometres(1, "in") / width
    if any(math.isclose(resolution, dpi, rel_tol=PRINT_RESOLUTION_TOLERANCE) for dpi in PRINT_RESOLUTIONS):
        return None
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        logger.warning(
            "The file's pixels are not square (%.4g x %.4g µm), so its pixel size is taken as unknown. "
            "Resample the image to square pixels to measure it in µm.",
            width,
            height,
        )
        return None
    return float(f"{math.sqrt(width * height):.6g}")


def convert_density(x_density: Any, y_density: Any, unit: str, is_calibration: bool = False) -> float | None:
    """Return the pixel size for densities per `unit`. `is_calibration` means that they are no print size."""
    try:
        width, height = (convert_to_micrometres(1 / float(density), unit) for density in (x_density, y_density))
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    if not is_calibration and (width > MAX_DENSITY_PIXEL_SIZE or x_density in MISLABELLED_RESOLUTIONS):
        return None
    return resolve_pixel_size(width, height)
