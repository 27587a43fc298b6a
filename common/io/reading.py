"""Reads an image from a file or an array. Training, evaluation and prediction all use these two functions."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from .anatomy import validate_anatomy
from .hounsfield import validate_hounsfield
from .images import Image, RgbImage, Volume
from .paths import FORMAT_NAMES, SLIDE_EXTENSIONS, get_extension, get_unsupported_extension, is_dicom, is_tiff_stack
from .readers.registry import RASTER_READER, find_image_reader
from .validation import validate_affine, validate_volume_shape, wrap_read_errors


def read_image(path: str | Path, kind: str, series: str | int | None = None) -> Image:
    """Read an input of `kind` "picture" or "ct". `series` is the UID or number of one series in a DICOM directory."""
    path = Path(path)
    with wrap_read_errors(path):
        _validate_format(path, kind)
        return _read_rgb_image(path) if kind == "picture" else _read_volume(path, series)


def _validate_format(path: Path, kind: str) -> None:
    extension = get_unsupported_extension(path, kind)
    if extension and not is_dicom(path) and (path.is_file() or extension == ".zarr"):
        advice = "Export the image, or a region of a slide, as PNG or TIFF"
        if kind == "ct":
            advice = "Export the volume as NIfTI or NRRD, with its orientation and spacing"
        raise InputError(f"the format {extension} is not supported, expected {FORMAT_NAMES[kind]}. {advice}.")


def _read_rgb_image(path: Path) -> RgbImage:
    from .rasters import convert_raster_to_image  # Imports Pillow, which CT does not need.

    if path.is_dir():
        raise InputError("it is a directory. Name one image file, or use a CT bundle for a DICOM series.")
    if get_extension(path) in SLIDE_EXTENSIONS:
        return _read_whole_slide(path)
    reader = find_image_reader(path, "picture") or RASTER_READER
    if reader.content == "volume":
        raise InputError(f"this bundle takes 2D images ({FORMAT_NAMES['picture']}), not a CT volume. Use a CT bundle.")
    if reader.content != "raster":
        raise InputError(f"it is not {FORMAT_NAMES['picture']}. Name an image file.")
    return convert_raster_to_image(reader.read(path))


def _read_whole_slide(path: Path) -> RgbImage:
    from .rasters import validate_image_size
    from .readers.slide import open_slide

    with open_slide(path) as slide:
        validate_image_size(*slide.shape[::-1])
        return RgbImage(slide.read_region(slide.levels[0].bounds), slide.pixel_size)


def _read_volume(path: Path, series: str | int | None) -> Volume:
    reader = find_image_reader(path, "ct")
    if is_tiff_stack(path):
        raise InputError(f"a TIFF stack has no orientation. Export the volume as {FORMAT_NAMES['ct']}.")
    if reader and reader.content == "raster":
        raise InputError(f"this bundle takes CT ({FORMAT_NAMES['ct']}), not a 2D image. Use a 2D bundle.")
    if not reader or reader.content != "volume":
        raise InputError(f"it is not {FORMAT_NAMES['ct']}. Export the volume in one of these formats.")
    return _validate_volume(reader.read(path, key="image", series=series))


def convert_array_to_image(array: np.ndarray, kind: str, affine: np.ndarray | None = None) -> Image:
    """Validate a uint8 RGB or grey array, or a volume in Hounsfield units with its RAS affine, like a file."""
    try:
        return (
            _convert_rgb_array(np.asarray(array), affine)
            if kind == "picture"
            else _convert_volume_array(np.asarray(array), affine)
        )
    except InputError as error:
        raise InputError(f"The array: {error}") from None


def _convert_rgb_array(array: np.ndarray, affine: np.ndarray | None) -> RgbImage:
    if affine is not None:
        raise InputError("it comes with an affine, but this bundle takes 2D images. Use a CT bundle for a volume.")
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or not array.size:
        raise InputError(f"it is {array.dtype} {array.shape}. Give an image as uint8, RGB (H, W, 3) or grey (H, W).")
    return RgbImage(np.require(array if array.shape[2:] == (3,) else np.dstack([array] * 3), requirements=["C", "W"]))


def _convert_volume_array(array: np.ndarray, affine: np.ndarray | None) -> Volume:
    if affine is None or np.shape(affine) != (4, 4):
        raise InputError("without its geometry, left cannot be told from right. Pass affine=, a 4x4 RAS matrix.")
    if array.ndim < 3 or array.dtype.kind not in "iuf":
        raise InputError(f"it is {array.dtype} {array.shape}. Give a CT as a 3D array of Hounsfield units.")
    pixels = array.reshape(validate_volume_shape(array.shape, array.itemsize))
    return _validate_volume(
        Volume(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), np.asarray(affine, np.float64))
    )


def _validate_volume(volume: Volume) -> Volume:
    validate_affine(volume.affine)
    validate_hounsfield(volume)
    validate_anatomy(volume)
    return volume
