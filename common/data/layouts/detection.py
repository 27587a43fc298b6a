"""Detects a dataset's layout. To add one, write its function and list it here."""

import os
from collections import Counter
from pathlib import Path

from ...errors import InputError
from ...io.paths import FORMAT_NAMES, detect_input_kind, list_visible_entries
from ...utils.text import normalize_name
from ..cases import Dataset
from ..patients import group_patients
from . import generic, published
from .dataset_json import attach_labels

LAYOUTS = (
    generic.find_decathlon,
    generic.find_nnunet,
    generic.find_images_and_labels,
    generic.find_monai_label_studies,
    published.find_synapse_raw,
    published.find_synapse_transunet,
    published.find_isic2018,
    published.find_isic2017,
    published.find_ph2,
    published.find_glas,
    published.find_monuseg,
)
KIND_NAMES = {"picture": "2D images", "ct": "CT volumes"}
MAX_SEARCH_DEPTH = 3  # Unpacking wraps a dataset in directories, as in PH2Dataset/PH2Dataset/PH2 Dataset images.


def find_dataset(directory: str | Path, kind: str, with_patient_groups: bool = True) -> Dataset:
    """Return the dataset in `directory`, or the only one below it. Files that do not pair up are in its `problems`."""
    directory = Path(os.path.abspath(directory))  # noqa: PTH100 (resolve() would follow links and change names)
    if normalize_name(directory.name) == "dataset.json" and directory.is_file():
        directory = directory.parent
    if not directory.is_dir():
        raise InputError(f"{directory}: there is no such directory. Give the directory of the unpacked dataset.")
    found = _search_datasets(directory, kind)
    if len(found) > 1:
        listed = ", ".join(f"{dataset.directory} ({dataset.layout})" for dataset in found[:8])
        raise InputError(f"{directory}: it holds several datasets: {listed}. Give the directory of one.")
    other_kind = "ct" if kind == "picture" else "picture"
    if not _contains_kind(found, kind) and _contains_kind(_search_datasets(directory, other_kind), other_kind):
        raise InputError(
            f"{directory}: the dataset holds {KIND_NAMES[other_kind]}, and this bundle takes {KIND_NAMES[kind]}. "
            "Use another bundle."
        )
    if not found or not (found[0].cases or found[0].problems):
        raise InputError(
            f"{directory}: found no labelled {FORMAT_NAMES[kind]} images. Put images/ and labels/ in it, with "
            "files paired by name, or give a dataset.json, or a known dataset as its publisher ships it."
        )
    [dataset] = found
    _make_names_unique(dataset)
    attach_labels(dataset)
    if with_patient_groups and not dataset.published:
        group_patients(dataset.cases)
    return dataset


def _search_datasets(directory: Path, kind: str) -> list[Dataset]:
    level = [directory]
    for _ in range(MAX_SEARCH_DEPTH + 1):
        matches = (next(filter(None, (layout(candidate, kind) for layout in LAYOUTS)), None) for candidate in level)
        if found := list(filter(None, matches)):
            return found
        level = [
            entry
            for candidate in level
            for entry in list_visible_entries(candidate)
            if entry.is_dir() and os.access(entry, os.R_OK)
        ]
    return []


def _contains_kind(datasets: list[Dataset], kind: str) -> bool:
    images = (Path(case["image"]) for dataset in datasets for case in dataset.cases)
    return any(detect_input_kind(image) == kind for image in images)


def _make_names_unique(dataset: Dataset) -> None:
    """Names that clash, such as train/images/1.png and test/images/1.png, gain the directories in which they differ."""
    counts = Counter(normalize_name(case["name"]) for case in dataset.cases)
    seen: Counter[str] = Counter()
    for case in dataset.cases:
        name = case["name"]
        if counts[normalize_name(name)] > 1:
            parent = Path(case["image"]).parent
            parts = (
                parent.relative_to(dataset.directory).parts
                if parent.is_relative_to(dataset.directory)
                else [parent.name]
            )
            name = "_".join([*(part for part in parts if normalize_name(part) != "images"), name])
        seen[normalize_name(name)] += 1
        if seen[normalize_name(name)] > 1:
            name += f" ({seen[normalize_name(name)]})"
        if case["patient"] == case["name"]:
            case["patient"] = name
        case["name"] = name


def require_dataset_directory(dataset_dir: str | None) -> Path:
    if dataset_dir is None or dataset_dir == "":
        raise InputError("no data is named: give --dataset_dir")
    return Path(str(dataset_dir))
