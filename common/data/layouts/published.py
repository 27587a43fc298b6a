"""Datasets as their publishers ship them. Each function returns None for a directory that is not in its layout."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...io.paths import get_extension, get_stem, list_visible_entries
from ...labels import SYNAPSE_LABELS
from ...utils.text import normalize_name
from ..cases import Case, Dataset
from .pairing import add_pairs, find_entry, list_named_images, list_named_masks, note_unlabelled, rename_cases

BTCV = {
    "spleen": 1,
    "right_kidney": 2,
    "left_kidney": 3,
    "gallbladder": 4,
    "esophagus": 5,
    "liver": 6,
    "stomach": 7,
    "aorta": 8,
    "inferior_vena_cava": 9,
    "portal_and_splenic_vein": 10,
    "pancreas": 11,
    "right_adrenal_gland": 12,
    "left_adrenal_gland": 13,
}
SYNAPSE_TEST = {f"case{number:04}" for number in (1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38)}


def find_synapse_raw(directory: Path, kind: str) -> Dataset | None:
    training = find_entry(directory, "training") or directory
    images = rename_cases(
        list_named_images(find_entry(training, "img"), kind), lambda name: normalize_name(name).replace("img", "case")
    )
    if kind != "ct" or not images or not all(re.fullmatch(r"case\d{4}", name) for name in images.values()):
        return None
    masks = rename_cases(
        list_named_masks(find_entry(training, "label"), kind),
        lambda name: normalize_name(name).replace("label", "case"),
    )
    dataset = Dataset(directory, "Synapse (BTCV)", published=True)
    add_pairs(dataset, "train", images, masks)
    cases, dataset.splits = dataset.cases, {}
    for case in cases:
        case["label_ids"] = dict(BTCV)
        dataset.splits.setdefault("test" if case["name"] in SYNAPSE_TEST else "train", []).append(case)
    if testing := find_entry(directory, "testing"):
        note_unlabelled(dataset, list_named_images(find_entry(testing, "img"), kind))
    return dataset


def find_synapse_transunet(directory: Path, kind: str) -> Dataset | None:
    """A patient's training slices form one case, so that validation scores volumes, as the test does."""
    parts = {"train": find_entry(directory, "train_npz"), "test": find_entry(directory, "test_vol_h5")}
    if kind != "ct" or not any(parts.values()):
        return None
    dataset = Dataset(directory, "Synapse (TransUNet)", published=True)
    for split, part in parts.items():
        volumes = defaultdict(list)
        for path, name in list_named_images(part, kind).items():
            volumes[re.sub(r"_slice\d+$", "", name)].append(str(path))
        for name, paths in volumes.items():
            paths.sort(key=lambda path: (len(path), path))
            case = Case(name=name, image=paths[0], label=paths[0], patient=name, label_ids=dict(SYNAPSE_LABELS))
            if len(paths) > 1:
                case["slices"] = paths
            dataset.splits.setdefault(split, []).append(case)
    return dataset


def find_isic2018(directory: Path, kind: str) -> Dataset | None:
    parts = {"train": "training", "val": "validation", "official_test": "test"}
    dataset = Dataset(directory, "ISIC 2018", published=True, test_fraction=260 / 2594)
    return _add_isic_cases(dataset, kind, parts, "isic2018_task1-2_{}_input", "isic2018_task1_{}_groundtruth")


def find_isic2017(directory: Path, kind: str) -> Dataset | None:
    parts = {"train": "training", "val": "validation", "test": "test_v2"}
    dataset = Dataset(directory, "ISIC 2017", published=True)
    return _add_isic_cases(dataset, kind, parts, "isic-2017_{}_data", "isic-2017_{}_part1_groundtruth")


def _add_isic_cases(
    dataset: Dataset, kind: str, parts: dict[str, str], image_directory: str, mask_directory: str
) -> Dataset | None:
    found = False
    for split, part in parts.items():
        if images := list_named_images(
            _find_extracted_directory(dataset.directory, image_directory.format(part)), kind
        ):
            masks = list_named_masks(_find_extracted_directory(dataset.directory, mask_directory.format(part)), kind)
            add_pairs(dataset, split, images, masks, optional=split != "train" and not masks)
            found = True
    return dataset if found else None


def find_ph2(directory: Path, kind: str) -> Dataset | None:
    images: dict[Path, str] = {}
    masks: dict[Path, str] = {}
    for case in list_visible_entries(directory):
        if re.fullmatch(r"imd\d+", name := normalize_name(case.name)):
            images |= dict.fromkeys(list_named_images(find_entry(case, f"{name}_dermoscopic_image"), kind), case.name)
            masks |= dict.fromkeys(list_named_masks(find_entry(case, f"{name}_lesion"), kind), case.name)
    if not images:
        return None
    dataset = Dataset(directory, "PH2", published=True, test_fraction=30 / 200)
    add_pairs(dataset, "train", images, masks)
    return dataset


def find_glas(directory: Path, kind: str) -> Dataset | None:
    files = list_named_images(directory, kind) if kind == "picture" else {}
    files = {path: name for path, name in files.items() if re.fullmatch(r"(?i)(train|test[ab])_\d+(_anno)?", name)}
    masks = {path: name for path, name in files.items() if normalize_name(name).endswith("_anno")}
    if not masks:
        return None
    dataset = Dataset(directory, "GlaS", published=True)
    for split in ("train", "test"):
        part = {path: name for path, name in files.items() if normalize_name(name).startswith(split)}
        images = {path: name for path, name in part.items() if path not in masks}
        add_pairs(dataset, split, images, {path: name for path, name in part.items() if path in masks})
    if grades := find_entry(directory, "grade.csv"):
        rows = csv.reader(grades.read_text(encoding="utf-8-sig", errors="replace").splitlines())
        patients = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1 and row[1].strip().isdigit()}
        for case in dataset.cases:
            case["patient"] = patients.get(case["name"], case["name"])
    return dataset


def find_test_part(case: Mapping[str, Any]) -> str | None:
    """Return "test_a" or "test_b" for a test case of GlaS, whose two test sets are scored separately."""
    match = re.match(r"test([ab])_", normalize_name(case["name"])) if case.get("dataset") == "GlaS" else None
    return match and f"test_{match[1]}"


def find_monuseg(directory: Path, kind: str) -> Dataset | None:
    training = _find_extracted_directory(directory, "monuseg 2018 training data", "monuseg training data") or directory
    test = _find_extracted_directory(directory, "monusegtestdata") or (
        directory if normalize_name(directory.name) == "monusegtestdata" else None
    )
    parts = {
        "train": (find_entry(training, "tissue images"), find_entry(training, "annotations")),
        "test": (test, test),
    }
    if kind != "picture" or not any(images for images, _ in parts.values()):
        return None
    dataset = Dataset(directory, "MoNuSeg", published=True)
    for split, (images, outlines) in parts.items():
        masks = {path: get_stem(path) for path in list_named_masks(outlines, kind) if get_extension(path) == ".xml"}
        add_pairs(dataset, split, list_named_images(images, kind), masks)
    for case in dataset.cases:
        if case["name"].startswith("TCGA-"):
            case["patient"] = case["name"][:12]
    dataset.notes.append("Masks are rasterised from the XML outlines, with 1-based pixel centres as the organisers do.")
    return dataset


def _find_extracted_directory(directory: Path, *names: str) -> Path | None:
    """Return the named subdirectory. Windows unpacks an archive into a second directory of the same name."""
    outer = find_entry(directory, *names)
    return outer and (find_entry(outer, *names) or outer)
