"""Thumbnails of scored cases, with the outlines of the reference and the prediction."""

import io
import tempfile
import weakref
from pathlib import Path

import numpy as np

from ..io.images import Image
from .overlays import draw_comparison

MAX_MEMORY_BYTES = 2**23


class ThumbnailStore:
    """Holds a JPEG of every case, since the median case is known only at the end.

    Past MAX_MEMORY_BYTES, the JPEGs move to an unnamed temporary file in `temporary_directory`.
    """

    def __init__(self, temporary_directory: Path | None = None) -> None:
        directory = None if temporary_directory is None else str(temporary_directory)
        self.file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=directory)  # noqa: SIM115 (see the finalizer)
        self.extents: dict[str, tuple[int, int]] = {}  # each case's offset and size in the file
        weakref.finalize(self, self.file.close)

    def add_case(self, name: str, image: Image, reference: np.ndarray, prediction: np.ndarray) -> None:
        jpeg = io.BytesIO()
        # Chroma subsampling would blur the two outlines into each other.
        draw_comparison(image, reference, prediction).save(jpeg, "JPEG", quality=80, subsampling=0)
        self.extents[name] = self.file.seek(0, io.SEEK_END), self.file.write(jpeg.getvalue())

    def read_jpeg(self, name: str) -> bytes:
        offset, size = self.extents[name]
        self.file.seek(offset)
        return self.file.read(size)
