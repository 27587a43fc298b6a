"""A 2D array of ids that is larger than memory and mostly zero."""

import os
from typing import IO

import numpy as np
from isal import isal_zlib

from .regions import Region

TILE_SIZE = 512


class SparseGrid:
    """Holds its non-zero tiles, compressed, in `file`. Everything else reads as 0."""

    def __init__(self, file: IO[bytes], dtype: type[np.unsignedinteger]) -> None:
        self._file, self.dtype = file, np.dtype(dtype)
        self._extents: dict[tuple[int, int], tuple[int, int]] = {}  # (row, column) to (offset, byte count)

    def write(self, region: Region, values: np.ndarray) -> None:
        for part in region.split(TILE_SIZE, TILE_SIZE):
            key = part.top // TILE_SIZE, part.left // TILE_SIZE
            tile = self._load_tile(key).copy() if key in self._extents else np.zeros((TILE_SIZE, TILE_SIZE), self.dtype)
            target = tile[part.get_slices(part.downsample(TILE_SIZE).upsample(TILE_SIZE))]
            if not np.array_equal(target, source := values[part.get_slices(region)]):
                target[:] = source
                offset = self._file.seek(0, os.SEEK_END)
                self._extents[key] = offset, self._file.write(isal_zlib.compress(tile.data, 1))

    def read(self, region: Region, step: int = 1) -> np.ndarray:
        rows, columns = np.arange(region.top, region.bottom, step), np.arange(region.left, region.right, step)
        values = self.sample(rows, columns)
        return np.zeros((len(rows), len(columns)), self.dtype) if values is None else values

    def sample(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Return the values at ascending `rows` x `columns`, or None if no stored tile holds any of them."""
        values = None
        for row in range(rows[0] // TILE_SIZE, rows[-1] // TILE_SIZE + 1):
            for column in range(columns[0] // TILE_SIZE, columns[-1] // TILE_SIZE + 1):
                if (row, column) not in self._extents:
                    continue
                if values is None:
                    values = np.zeros((len(rows), len(columns)), self.dtype)
                y, x = (
                    slice(*indices.searchsorted([index * TILE_SIZE, (index + 1) * TILE_SIZE]))
                    for indices, index in ((rows, row), (columns, column))
                )
                values[y, x] = self._load_tile((row, column))[rows[y] % TILE_SIZE].take(columns[x] % TILE_SIZE, axis=1)
        return values

    def list_tiles(self) -> list[Region]:
        """Return the stored tiles, outside which all values are 0."""
        return [Region(column, row, column + 1, row + 1).upsample(TILE_SIZE) for row, column in self._extents]

    def _load_tile(self, key: tuple[int, int]) -> np.ndarray:
        offset, byte_count = self._extents[key]
        self._file.seek(offset)
        return np.frombuffer(isal_zlib.decompress(self._file.read(byte_count)), self.dtype).reshape(TILE_SIZE, -1)
