"""Decodes a case as the format 1 release did, faults included, to verify the data hash in that format's checkpoints.

Nothing is trained on or scored from these pixels, and this code must not follow fixes to the readers.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import InputError
from ..io.images import RgbImage, Volume
from ..io.masks import read_mask
from ..io.paths import ITK_EXTENSIONS, OUTLINE_EXTENSIONS, RASTER_EXTENSIONS, get_extension, is_dicom
from ..io.readers.outlines import read_outlines
from ..io.validation import wrap_read_errors
from ..labels import Labels, build_default_id_map, build_id_map_by_name
from .cases import Case, Dataset, read_case
from .inspection import CaseContent, hash_decoded_case
from .layouts.dataset_json import read_dataset_labels


def inspect_format_1_case(case: Case, dataset: Dataset, kind: str, labels: Labels) -> CaseContent:
    """Return the hashes of `case`, which are empty if it cannot be decoded."""
    if "annotated" in case:  # Segment lists were not read.
        case = case.copy()
        del case["annotated"]
        case["label_ids"] = read_dataset_labels(dataset.directory) or {}
    with suppress(InputError), wrap_read_errors(Path(case["image"])):
        read = _read_raster_case if kind == "picture" else _read_volume_case
        return CaseContent(b"", *hash_decoded_case(*read(case, labels)))
    return CaseContent()


def _read_volume_case(case: Case, labels: Labels) -> tuple[Volume | RgbImage, np.ndarray]:
    (volume, mask), path = read_case(case, "ct", labels), Path(case["image"])
    if isinstance(volume, Volume) and get_extension(path) in ITK_EXTENSIONS:  # Units were not read.
        volume = replace(volume, unit=1.0)
    elif path.is_dir() or is_dicom(path):  # Padding kept its stored value.
        from ..io.readers.dicom import read_series_slices
        from ..io.readers.dicom_pixels import read_frames

        read_frames([(item.pixels, item.frame) for item in read_series_slices(path)], volume.pixels.T)
    return volume, mask


def _read_raster_case(case: Case, labels: Labels) -> tuple[RgbImage, np.ndarray]:
    decoded, path = _decode_raster(Path(case["image"])), Path(case["label"])
    if decoded.mode.startswith(("I", "F")):
        decoded = Image.fromarray(_convert_to_uint8(np.asarray(decoded)))
    decoded.info.pop("transparency", None)
    image = RgbImage(np.array(decoded.convert("RGB")))
    named = case.get("label_ids")
    ids = build_id_map_by_name(named, labels) if named and not len(named) == len(labels) == 1 else None
    is_binary = len(labels) == 1 and ids is None
    if is_binary and get_extension(path) in OUTLINE_EXTENSIONS:
        return image, _read_outlines(path, image.shape) * np.uint8(*labels.values())
    if get_extension(path) not in RASTER_EXTENSIONS:
        return image, read_mask(path, image, labels, ids)
    mask = _decode_raster(path)
    values = _get_mask_colours(mask)
    if is_binary:
        return image, _find_foreground(mask, values) * np.uint8(*labels.values())
    ids = (ids or build_default_id_map(labels)) | {0: 0}
    if mask.mode == "P" and (values.ndim == 3 or not np.isin(values, list(ids)).all()):
        values = np.asarray(mask)
    unique, indices = np.unique(values, return_inverse=True)
    return image, np.array([ids[value] for value in unique.tolist()], np.uint8)[indices].reshape(values.shape)


def _decode_raster(path: Path) -> Image.Image:
    with path.open("rb") as file:
        image: Image.Image = Image.open(file)
        tags = dict(image.getexif()) if image.format == "TIFF" and "RGB" in image.mode else {}
        if np.max(tags.get(ExifTags.Base.BitsPerSample, 8)) > 8:
            is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
            if (is_planar and image.info["compression"] == "raw") or np.asarray(image)[..., :3].max() < 16:
                import tifffile

                values = tifffile.imread(path, key=0)
                image = Image.fromarray(
                    _convert_to_uint8((np.moveaxis(values, 0, 2) if is_planar else values)[..., :3])
                )
                image.getexif()[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    return (values >> next(bits - 8 for bits in (8, 12, 16) if int(values.max()) < 2**bits)).astype(np.uint8)


def _get_mask_colours(mask: Image.Image) -> np.ndarray:
    if mask.mode in ("1", "L"):
        return np.asarray(mask.convert("L"))
    if mask.mode.startswith(("I", "F")):
        return np.rint(np.asarray(mask)).astype(np.int64)
    rgb, alpha = np.split(np.asarray(mask.convert("RGBA")), [3], axis=2)
    if alpha.min() < alpha.max():
        painted = alpha > alpha.max() // 2
        rgb = rgb * painted if (rgb * painted).any() else np.repeat(painted, 3, axis=2) * np.uint8(255)
    return rgb[..., 0] if (rgb == rgb[..., :1]).all() else rgb


def _find_foreground(mask: Image.Image, values: np.ndarray) -> np.ndarray:
    if mask.mode == "P" and (not values.any() or (values.ndim == 3 and values.any(axis=2).all())):
        return np.asarray(mask) != 0
    grey = values.max(axis=2) if values.ndim == 3 else values
    is_blurred = mask.format in ("JPEG", "MPO")
    if grey.dtype == np.uint8 and grey.max() >= 250:
        counts = np.bincount(grey.ravel(), minlength=256)
        has_soft_edges = np.count_nonzero(counts) > 8 and counts[1:128].any()
        is_blurred |= bool(has_soft_edges and 4 * counts[250:].sum() > counts[128:].sum())
    return grey >= 128 if is_blurred else grey != 0


def _read_outlines(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Fill every region as a polygon, whatever its type."""
    tree = ElementTree.parse(path)
    for region in tree.iter("Region"):
        region.attrib.clear()
    with tempfile.TemporaryDirectory() as directory:
        tree.write(polygons := Path(directory, path.name))
        return read_outlines(polygons, shape)
