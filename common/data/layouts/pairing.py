"""Pairs images with masks by name."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ...io.paths import (
    MASK_SUFFIX,
    OUTLINE_EXTENSIONS,
    RASTER_EXTENSIONS,
    VOLUME_EXTENSIONS,
    find_dicom_directories,
    get_extension,
    get_stem,
    is_dicom,
    list_image_files,
    list_visible_entries,
)
from ...utils.text import normalize_name
from ..cases import Case, Dataset


def find_entry(directory: Path, *names: str) -> Path | None:
    """Return the directory's entry with one of these lower-case names, in any case."""
    entries = (
        {normalize_name(entry.name): entry for entry in list_visible_entries(directory)} if directory.is_dir() else {}
    )
    return next((entries[name] for name in names if name in entries), None)


def list_named_images(directory: Path | None, kind: str) -> dict[Path, str]:
    """Return each image in a directory with its case's name. A DICOM series is named by the entry that holds it."""
    if directory is None or not directory.is_dir():
        return {}
    images = {path: get_stem(path) for path in list_image_files(directory, kind)}
    for entry in list_visible_entries(directory) if kind == "ct" else []:
        if entry.is_dir():
            images |= dict.fromkeys(find_dicom_directories(entry), entry.name)
        elif is_dicom(entry):
            images[entry] = get_stem(entry)
    return images


def list_named_masks(directory: Path | None, kind: str) -> dict[Path, str]:
    """Return each mask file, and each directory with a file for each label, with its stem."""
    if directory is None or not directory.is_dir():
        return {}
    extensions = VOLUME_EXTENSIONS + (RASTER_EXTENSIONS + OUTLINE_EXTENSIONS if kind == "picture" else ())
    return {
        path: get_stem(path)
        for path in list_visible_entries(directory)
        if get_extension(path) in extensions or path.is_dir()
    }


def rename_cases(names: dict[Path, str], rename: Callable[[str], str]) -> dict[Path, str]:
    return {path: rename(name) for path, name in names.items()}


def add_pairs(
    dataset: Dataset, split: str, images: dict[Path, str], masks: dict[Path, str], optional: bool = False
) -> None:
    """Add a case for each image with one mask, and a problem for every other file.

    With `optional`, images without a mask are the layout's unlabelled part: they are only counted.
    """
    images_by_name, masks_by_name = defaultdict(list), defaultdict(list)
    for path, name in images.items():
        images_by_name[normalize_name(name)].append(path)
    for path, name in masks.items():
        masks_by_name[
            normalize_name(name if normalize_name(name) in images_by_name else MASK_SUFFIX.sub("", name))
        ].append(path)
    unlabelled = []
    for key, paths in images_by_name.items():
        name, found = images[paths[0]], masks_by_name.pop(key, [])
        if not found and optional:
            unlabelled += paths
        elif not found:
            dataset.problems.append(f"{paths[0]}: the image has no mask. Add one named {name}, or remove the image.")
        elif len(paths) > 1 or len(found) > 1:
            dataset.problems.append(
                f"{', '.join(map(str, paths + found))}: several images or masks share the name {name}, "
                "so they cannot be paired. Rename or remove the extra ones."
            )
        else:
            case = Case(name=name, image=str(paths[0]), label=str(found[0]), patient=name)
            dataset.splits.setdefault(split, []).append(case)
    for paths in masks_by_name.values():
        dataset.problems += [f"{path}: the mask has no image. Add the image, or remove the mask." for path in paths]
    note_unlabelled(dataset, unlabelled)


def note_unlabelled(dataset: Dataset, images: Iterable[Path]) -> None:
    if paths := list(images):
        plural = "s" * (len(paths) > 1)
        dataset.notes.append(f"Skipped {len(paths)} unlabelled image{plural} in {paths[0].parent}.")
