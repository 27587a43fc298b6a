"""Writes a mask or instance ids as a tiled pyramidal TIFF, one tile at a time."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from isal import isal_zlib

from ..utils.atomic import atomic_write
from .regions import Region

TILE_SIZE = 512
MICROMETRES_PER_CENTIMETRE = 10_000

# Returns the values at full-resolution rows x columns, or None where all are 0.
Sampler = Callable[[np.ndarray, np.ndarray], np.ndarray | None]


def write_pyramid(
    path: Path, sample: Sampler, shape: tuple[int, int], dtype: np.dtype, pixel_size: float | None
) -> None:
    """Each level halves the one before, by nearest neighbour. Levels are top-level pages, as OpenSlide requires."""
    empty_tile = zlib.compress(bytes(TILE_SIZE**2 * dtype.itemsize), 9)  # libtiff rejects tiles without data.

    def encode_tiles(bounds: Region, step: int) -> Iterator[bytes]:
        for tile in bounds.split(TILE_SIZE, TILE_SIZE):
            values = sample(np.arange(tile.top, tile.bottom) * step, np.arange(tile.left, tile.right) * step)
            if values is None:
                yield empty_tile
            else:
                padded = np.zeros((TILE_SIZE, TILE_SIZE), dtype)
                padded[tile.get_slices(tile)] = values
                yield isal_zlib.compress(padded.data, 1)

    level_count = 1 + max((max(shape) - 1) // TILE_SIZE, 1).bit_length()
    with atomic_write(path) as temporary_path, tifffile.TiffWriter(temporary_path, bigtiff=True, ome=False) as writer:
        for step in (2**level for level in range(level_count)):
            bounds = Region(0, 0, shape[1], shape[0]).downsample(step)
            writer.write(
                encode_tiles(bounds, step),
                shape=bounds.shape,
                dtype=dtype,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="zlib",
                photometric="minisblack",
                subfiletype=int(step > 1),
                resolution=(MICROMETRES_PER_CENTIMETRE / (pixel_size * step),) * 2 if pixel_size else None,
                resolutionunit="CENTIMETER" if pixel_size else None,
                metadata=None,
            )
