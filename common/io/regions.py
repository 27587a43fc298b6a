"""Rectangles on a pixel grid."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .images import Image


class Region(NamedTuple):
    """`right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_slices(cls, index: tuple[slice, ...]) -> "Region":
        rows, columns = index
        return cls(columns.start, rows.start, columns.stop, rows.stop)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    def get_slices(self, origin: "Region | None" = None) -> tuple[slice, slice]:
        """Return the index of this region in an array that covers `origin`, or the whole grid."""
        left, top = origin[:2] if origin else (0, 0)
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)

    def intersect(self, other: "Region") -> "Region":
        left, top = max(self.left, other.left), max(self.top, other.top)
        return Region(left, top, max(min(self.right, other.right), left), max(min(self.bottom, other.bottom), top))

    def enclose(self, other: "Region") -> "Region":
        return Region(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def shift(self, origin: "Region") -> "Region":
        """Convert from coordinates within `origin` to those of the whole grid."""
        return Region(
            self.left + origin.left, self.top + origin.top, self.right + origin.left, self.bottom + origin.top
        )

    def expand(self, margin: int) -> "Region":
        return Region(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def upsample(self, factor: int) -> "Region":
        return Region(*(value * factor for value in self))

    def downsample(self, factor: int) -> "Region":
        """Return the smallest region that covers this one on a grid that is `factor` times coarser."""
        return Region(self.left // factor, self.top // factor, -(-self.right // factor), -(-self.bottom // factor))

    def split(self, height: int, width: int) -> Iterator["Region"]:
        """Yield this region's parts in the cells of a grid of `height` x `width` pixels, row by row."""
        for top in range(self.top - self.top % height, self.bottom, height):
            for left in range(self.left - self.left % width, self.right, width):
                yield self.intersect(Region(left, top, left + width, top + height))


def resolve_region(region: Region | None, shape: tuple[int, ...]) -> Region:
    """Return `region`, or the whole image for None. Raise unless it is inside an image of `shape`."""
    bounds = Region(0, 0, shape[1], shape[0])
    if region is not None and (region.intersect(bounds) != region or not region.area):
        height, width = region.shape
        raise InputError(
            f"--region {region.left},{region.top},{width},{height} is not inside its {shape[1]}x{shape[0]} pixels. "
            "Give X,Y,W,H in full-resolution pixels."
        )
    return region or bounds


def crop_image(image: Image, region: Region | None) -> Image:
    if region is None:
        return image
    return replace(image, pixels=image.pixels[resolve_region(region, image.shape).get_slices()].copy())


def pad_to_image(values: np.ndarray, region: Region | None, image: Image) -> np.ndarray:
    """Return the `values` of `region` on the grid of `image`, with 0 around them."""
    if region is None:
        return values
    return np.pad(values, [(region.top, image.shape[0] - region.bottom), (region.left, image.shape[1] - region.right)])
