"""Reads a mask in any encoding onto its image's grid, in the model's label ids."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..labels import IGNORE_NAME, Labels, build_default_id_map, get_ignore_id, match_label_names, normalize_label_name
from .images import Image, RgbImage, Volume, compute_axis_order, compute_index_transform, reorient_array
from .label_ids import is_0_255_mask, remap_ids, round_to_integers, split_binary_mask
from .orientation import OrientedImage, apply_orientation
from .paths import ITK_EXTENSIONS, get_extension, get_stem, list_visible_entries
from .raster_masks import extract_binary_mask, extract_ids, extract_object_values
from .readers.geojson import read_geojson_objects
from .readers.outlines import draw_patches, read_outline_objects
from .readers.registry import Reader, find_mask_reader, read_volume
from .validation import format_shape, validate_affine, wrap_read_errors

# In voxels. Below 0.5, every voxel of the mask is still nearest to its own voxel of the volume.
GRID_TOLERANCE = 0.45

Region = tuple[np.ndarray, int]  # A bool array on the image's grid, and its id.


def read_mask(path: str | Path, image: Image, labels: Labels, ids: Mapping[int, int] | None = None) -> np.ndarray:
    """Return a uint8 array of `image.shape` that holds the ids of `labels`, and their ignore id at ignored pixels.

    `path` is a file, or a directory with a file for each label. `ids` maps the file's ids to label ids, to 0 or to
    `get_ignore_id(labels)`.
    """
    path = Path(path)
    ignored_ids = [file_id for file_id, value in (ids or {}).items() if value == get_ignore_id(labels)]
    with wrap_read_errors(path):
        if path.is_dir():
            return _merge_regions(_read_mask_directory(path, image, labels, ignored_ids), image)
        if _has_slicer_segments(path):
            return _merge_regions(_read_slicer_segments(path, image, labels), image)
        if get_extension(path) == ".geojson" and isinstance(image, RgbImage):
            objects = _read_geojson(path, image, labels).items()
            return _merge_regions(((ids != 0, value) for value, ids in objects), image)
        if isinstance(image, RgbImage) and _is_binary(labels, ids):
            return _merge_regions(_read_binary_mask(path, image, max(labels.values()), labels, ignored_ids), image)
        return _read_id_mask(path, image, labels, ids)


def read_object_values(
    path: Path, image: Image, labels: Labels, allow_soft_edges: bool = True
) -> tuple[np.ndarray | None, bool]:
    """Return a one-label mask's stored values, or None if they cannot identify objects, and whether they surely do."""
    if path.is_dir() or _has_slicer_segments(path):
        return None, False
    if get_extension(path) == ".geojson":
        return _read_geojson(path, image, labels).get(max(labels.values())), True
    reader = _get_reader(path, image)
    if reader.content == "outlines":
        return draw_patches(read_outline_objects(path, image.shape), image.shape), True
    if reader.content == "raster":
        values = extract_object_values(reader.read(path), allow_soft_edges)
        return None if values is None else _validate_shape(values, image), False
    volume = _read_mask_volume(path)
    return _align_to_grid(round_to_integers(volume.pixels), volume, image), False


def _has_slicer_segments(path: Path) -> bool:
    if get_extension(path) not in ITK_EXTENSIONS:
        return False
    from .readers.itk import has_segments

    return has_segments(path)


def _read_geojson(path: Path, image: Image, labels: Labels) -> dict[int, np.ndarray]:
    """Return the object ids of each label id, and last of the ignore id.

    A single label takes the objects of its own class and the unclassified ones, or all if no class has its name.
    """
    objects = read_geojson_objects(path, image.shape, labels)
    names = dict.fromkeys(name for name, _ in objects)
    if len(labels) > 1:
        if "" in names:
            raise InputError(f"it has unclassified objects. Give each one of the classes {', '.join(labels)}.")
        values = dict(_match_region_names(names, labels))
    else:
        [(label, label_id)] = labels.items()
        matching = [name for name in names if normalize_label_name(name) == normalize_label_name(label)]
        values = dict.fromkeys([*matching, ""] if matching else names, label_id)
        values.pop(IGNORE_NAME, None)
        values |= {IGNORE_NAME: get_ignore_id(labels)} if IGNORE_NAME in names else {}
    return {
        value: draw_patches((patch for name, patch in objects if values.get(name) == value), image.shape)
        for value in dict.fromkeys(values.values())
    }


def _is_binary(labels: Labels, ids: Mapping[int, int] | None) -> bool:
    """Return whether the model has one label, and `ids` does no more than declare ignored pixels."""
    if len(labels) > 1 or ids is None:
        return len(labels) == 1
    ignore_id = get_ignore_id(labels)
    targets = [value for file_id, value in ids.items() if file_id != 0 and value != ignore_id]
    return ignore_id in ids.values() and targets in ([], list(labels.values()))


def _get_reader(path: Path, image: Image) -> Reader:
    reader = find_mask_reader(path)
    if reader is None or (isinstance(image, Volume) and reader.content != "volume"):
        formats = "PNG, BMP, TIFF or JPEG" if isinstance(image, RgbImage) else "NIfTI, NRRD or MHA"
        raise InputError(f"a '{path.suffix}' file cannot be the mask of this image. Save it as {formats}.")
    return reader


def _read_id_mask(path: Path, image: Image, labels: Labels, ids: Mapping[int, int] | None) -> np.ndarray:
    reader, id_map = _get_reader(path, image), _build_file_id_map(ids, labels)
    if reader.content == "outlines":
        raise InputError(f"outlines hold one class, and the model has {len(labels)}. Give one name with --labels.")
    if reader.content == "raster":
        return _validate_shape(remap_ids(extract_ids(reader.read(path), id_map), id_map, labels), image)
    volume = _read_mask_volume(path)
    if ids is None and len(labels) == 1 and is_0_255_mask(volume.pixels):
        id_map[255] = max(labels.values())
    return _align_to_grid(remap_ids(volume.pixels, id_map, labels), volume, image)


def _build_file_id_map(ids: Mapping[int, int] | None, labels: Labels) -> dict[int, int]:
    default = {0: 0} | build_default_id_map(labels)
    if ids is None:
        return default
    default[get_ignore_id(labels)] = get_ignore_id(labels)
    return {file_id: default[value] for file_id, value in ids.items() if value in default} | {0: 0}


def _read_binary_mask(
    path: Path, image: Image, label_id: int, labels: Labels, ignored_ids: Collection[int]
) -> list[Region]:
    """Return the foreground of a file that holds one structure, and its ignored pixels if any are declared."""
    reader, values = _get_reader(path, image), (label_id, get_ignore_id(labels))
    if reader.content == "outlines":
        return [(reader.read(path, shape=image.shape), label_id)]
    if reader.content == "raster":
        regions = zip(extract_binary_mask(reader.read(path), ignored_ids), values, strict=True)
        return [(_validate_shape(region, image), value) for region, value in regions if region is not None]
    volume = _read_mask_volume(path)
    regions = zip(split_binary_mask(volume.pixels, ignored_ids), values, strict=True)
    return [(_align_to_grid(region, volume, image), value) for region, value in regions if region is not None]


def _read_mask_volume(path: Path) -> Volume:
    volume = read_volume(path, "label")
    if volume.slope != 1 or volume.intercept != 0:
        return replace(volume, pixels=volume.rescale(np.transpose).T, slope=1.0, intercept=0.0)
    return volume


def _read_mask_directory(
    directory: Path, image: Image, labels: Labels, ignored_ids: Collection[int]
) -> Iterator[Region]:
    content = "raster" if isinstance(image, RgbImage) else "volume"
    files = {
        get_stem(path): path
        for path in list_visible_entries(directory)
        if (reader := find_mask_reader(path)) and reader.content == content and not path.is_dir()
    }
    if not files:
        raise InputError("the directory holds no masks. Add a file for each label, named after the label.")
    for name, value in _match_region_names(files, labels):
        with wrap_read_errors(files[name]):
            regions = _read_binary_mask(files[name], image, value, labels, ignored_ids)
        yield from regions


def _read_slicer_segments(path: Path, image: Image, labels: Labels) -> Iterator[Region]:
    from .readers.itk import read_segments

    segments = read_segments(path)
    for matched_name, value in _match_region_names([name for name, _, _ in segments], labels):
        for name, layer, stored_value in segments:
            if name == matched_name:
                yield _align_to_grid(layer.pixels == stored_value, layer, image, may_be_cropped=True), value


def _match_region_names(names: Iterable[str], labels: Labels) -> list[tuple[str, int]]:
    """Return the names of files or segments with their ids. A region named "ignore" comes last, with the ignore id."""
    is_reserved = IGNORE_NAME not in map(normalize_label_name, labels)
    is_ignored = {name: is_reserved and normalize_label_name(name) == IGNORE_NAME for name in names}
    matched = match_label_names([name for name, ignored in is_ignored.items() if not ignored], labels)
    return matched + [(name, get_ignore_id(labels)) for name, ignored in is_ignored.items() if ignored]


def _merge_regions(regions: Iterable[Region], image: Image) -> np.ndarray:
    """Where regions overlap the later one takes precedence, so a tumour that is listed after its organ is kept."""
    mask = np.zeros_like(image.pixels, np.uint8) if isinstance(image, Volume) else np.zeros(image.shape, np.uint8)
    for region, value in regions:
        np.copyto(mask, np.uint8(value), where=region)
    return mask


def _validate_shape(mask: np.ndarray, image: Image) -> np.ndarray:
    if mask.shape == image.shape:
        return mask
    step = -1 if isinstance(image, RgbImage) else 1  # The size of a 2D image is given as width x height.
    is_rotated = isinstance(image, RgbImage) and mask.shape == image.shape[::-1]
    raise InputError(
        f"the mask's size is {format_shape(mask.shape[::step])} "
        f"and its image's is {format_shape(image.shape[::step])}. "
        + ("Rotate it to match the image as a viewer displays it." if is_rotated else "Export it on the image's grid.")
    )


def _align_to_image(mask: np.ndarray, affine: np.ndarray, image: RgbImage, may_be_cropped: bool) -> np.ndarray:
    """Take a (W, H, 1) mask on the stored grid, as 3D Slicer and MONAI Label save it, to the displayed grid."""
    if mask.shape[2] != 1:
        return _validate_shape(mask.T, image)
    orientation = image.orientation if isinstance(image, OrientedImage) else 1
    stored_shape = image.shape[::-1] if orientation in range(5, 9) else image.shape
    plane = mask[:, :, 0].T
    if plane.shape != stored_shape:
        if not may_be_cropped or not affine.any():
            raise InputError(
                f"the mask's size is {format_shape(plane.shape[::-1])} and its image's is "
                f"{format_shape(stored_shape[::-1])} as stored, without EXIF rotation. Export it on that grid."
            )
        plane = _pad_cropped_plane(plane, affine, stored_shape)
    return np.ascontiguousarray(apply_orientation(plane, orientation))


def _pad_cropped_plane(plane: np.ndarray, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """ITK puts the first pixel of a 2D image at the origin, so the mask's own origin is its offset."""
    validate_affine(affine)
    offset = np.linalg.solve(affine[:3, :3], affine[:3, 3])[1::-1]
    start = np.rint(offset).astype(int)
    end_padding = shape - start - plane.shape
    is_aligned = compute_axis_order(affine) == (0, 1, 2) and np.abs(offset - start).max() <= GRID_TOLERANCE
    if not is_aligned or min(*start, *end_padding) < 0:
        raise InputError(
            f"the cropped mask ({format_shape(plane.shape[::-1])} at x={offset[1]:g}, y={offset[0]:g}) does not lie on "
            f"its image's grid ({format_shape(shape[::-1])}). Export it with the image as its reference."
        )
    return np.pad(plane, list(zip(start, end_padding, strict=True)))


def _align_to_grid(mask: np.ndarray, source: Volume, image: Image, may_be_cropped: bool = False) -> np.ndarray:
    """Take `mask` from the axis order of `source` to that of `image`, without resampling."""
    if isinstance(image, RgbImage):
        return _align_to_image(mask, source.affine, image, may_be_cropped)
    validate_affine(source.affine)
    to_image = compute_index_transform(source, image)
    reoriented = reorient_array(mask, to_image)
    if not may_be_cropped:
        _validate_shape(reoriented, image)
    corners = np.array(list(product(*((0, length - 1) for length in mask.shape))))
    actual = corners @ to_image[:3, :3].T + to_image[:3, 3]
    order = list(compute_axis_order(to_image))
    expected = corners[:, order] * np.sign(to_image[range(3), order])
    start = np.rint(actual.min(axis=0)).astype(int) if may_be_cropped else np.zeros(3, int)
    error = np.abs(actual - (expected - expected.min(axis=0) + start)).max()
    if error > GRID_TOLERANCE or (start < 0).any() or (start + reoriented.shape > image.shape).any():
        raise InputError(
            "the mask does not lie on its volume's grid: their origins, spacings or directions (the affines) differ. "
            "Check that they belong together, and export the mask with the volume as its reference."
        )
    if reoriented.shape == image.shape:
        return reoriented if reoriented.flags.forc else reoriented.copy(order="K")  # torch refuses negative strides.
    return np.pad(reoriented, list(zip(start, image.shape - start - reoriented.shape, strict=True)))
