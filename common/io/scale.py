"""Applies a pixel size that the user gives."""

from dataclasses import replace

from .images import Image, RgbImage


def override_pixel_size(image: Image, pixel_size: float | None) -> Image:
    """Return a 2D `image` with `pixel_size` in µm, unless that is None."""
    if pixel_size is None or not isinstance(image, RgbImage):
        return image
    return replace(image, pixel_size=float(pixel_size))
