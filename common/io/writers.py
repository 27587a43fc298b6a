"""Write a mask on its image's own grid."""

import zlib
from pathlib import Path

import numpy as np

from ..labels import Labels
from ..utils.atomic import atomic_write
from .images import Image, Volume
from .paths import get_stem


def list_mask_files(path: str | Path, image: Image) -> list[Path]:
    """Return every file that `write_mask` writes: `path`, then an NRRD if ITK cannot align the NIfTI with `image`."""
    path = Path(path)
    if isinstance(image, Volume):
        from .volume_writers import requires_nrrd

        if requires_nrrd(image):
            return [path, path.with_name(get_stem(path) + ".nrrd")]
    return [path]


def write_mask(path: str | Path, mask: np.ndarray, image: Image, labels: Labels) -> None:
    """Write NIfTI with the volume's geometry, or PNG: 0 and 255 where there is one label, else ids."""
    if mask.shape != image.shape:
        raise ValueError(f"A mask of shape {mask.shape} does not fit an image of shape {image.shape}.")
    path, *nrrd_paths = list_mask_files(path, image)
    with atomic_write(path) as temporary_path:
        if isinstance(image, Volume):
            from .volume_writers import write_nifti, write_nrrd

            write_nifti(temporary_path, mask, image, labels)
            for nrrd_path in nrrd_paths:  # Renamed first, so the NIfTI never exists without it.
                with atomic_write(nrrd_path) as temporary_nrrd_path:
                    write_nrrd(temporary_nrrd_path, mask, image, labels)
        else:
            from PIL.Image import fromarray

            values = (mask != 0) * np.uint8(255) if len(labels) == 1 else mask.astype(np.uint8, copy=False)
            fromarray(values).save(temporary_path, "PNG", compress_level=1, compress_type=zlib.Z_RLE)


def write_instances(path: Path, instances: np.ndarray, pixel_size: float | None) -> None:
    """Write object ids as a TIFF: uint16 if they fit, and else uint32."""
    import tifffile

    values = instances.astype(np.uint16 if instances.max(initial=0) < 2**16 else np.uint32)
    resolution = None if pixel_size is None else (1e4 / pixel_size,) * 2
    with atomic_write(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            values,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            resolution=resolution,
            resolutionunit=None if resolution is None else "centimeter",
        )
