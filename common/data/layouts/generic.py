"""The layouts of a user's own data. Each function returns None for a directory that is not in its layout."""

import re
from collections import Counter
from pathlib import Path

from ...errors import InputError
from ...io.paths import detect_input_kind, get_extension, get_stem, list_visible_entries
from ...utils.text import normalize_name
from ..cases import Case, Dataset
from .dataset_json import read_dataset_json, read_json_object
from .pairing import add_pairs, find_entry, list_named_images, list_named_masks, note_unlabelled, rename_cases

SPLIT_DIRECTORIES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_KEYS = {"train": ("training", "train"), "val": ("validation", "val"), "test": ("test", "testing")}


def find_images_and_labels(directory: Path, kind: str) -> Dataset | None:
    parts = {split: part for split, names in SPLIT_DIRECTORIES.items() if (part := find_entry(directory, *names))}
    parts = {split: part for split, part in parts.items() if part.is_dir()}
    flat = find_entry(directory, "images")
    if not flat and not any(find_entry(part, "images") for part in parts.values()):
        return None
    dataset = Dataset(directory, "images and labels")
    for split, part in [*([("train", directory)] if flat else []), *parts.items()]:
        images, masks = find_entry(part, "images"), find_entry(part, "labels", "masks")
        if images:
            found = list_named_masks(masks, kind)
            add_pairs(dataset, split, list_named_images(images, kind), found, optional=split == "test" and not found)
        else:
            dataset.problems.append(f"{part}: it has no images directory. Put its files in images/ and labels/.")
    for other in list_visible_entries(directory):
        if other not in parts.values() and normalize_name(other.name) != "images" and find_entry(other, "images"):
            dataset.notes.append(f"Skipped {other}: only train, val and test are splits.")
    return dataset


def find_monai_label_studies(directory: Path, kind: str) -> Dataset | None:
    """A studies directory: images at the top, masks in labels/final, and their segment lists in datastore_v2.json."""
    final = find_entry(find_entry(directory, "labels") or directory, "final")
    if not final or final.parent == directory:
        return None
    dataset = Dataset(directory, "MONAI Label studies")
    add_pairs(dataset, "train", list_named_images(directory, kind), list_named_masks(final, kind), optional=True)
    if datastore := find_entry(directory, "datastore_v2.json"):
        _attach_segment_lists(dataset, datastore)
    return dataset


def _attach_segment_lists(dataset: Dataset, datastore: Path) -> None:
    """3D Slicer numbers a mask by its own segment list, which MONAI Label stores as the label's `label_info`."""
    content = read_json_object(datastore)
    try:
        studies = {normalize_name(name): study for name, study in content.get("objects", {}).items()}
        for case in dataset.cases:
            label = studies.get(normalize_name(case["name"]), {}).get("labels", {}).get("final", {})
            if segments := label.get("info", {}).get("label_info"):
                case["annotated"] = [str(segment["name"]) for segment in segments]
                if ids := {str(segment["name"]): int(segment["idx"]) for segment in segments if segment.get("idx")}:
                    case["label_ids"] = ids
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f'{datastore}: expected each label_info to be a list of {{"name": ..., "idx": ...}} ({error!r}). '
            "Submit the label again."
        ) from error


def find_decathlon(directory: Path, kind: str) -> Dataset | None:
    """A dataset.json that lists the cases."""
    path, content = read_dataset_json(directory)
    lists = {split: content[key] for split, keys in SPLIT_KEYS.items() for key in keys if key in content}
    if not lists:
        return None
    dataset = Dataset(directory, "Decathlon")
    for split, entries in lists.items():
        if not isinstance(entries, list):
            raise InputError(f'{path}: the {split} cases are not a list. Give [{{"image": ..., "label": ...}}, ...].')
        unlabelled = []
        for entry in entries:
            fields = entry if isinstance(entry, dict) else {"image": entry}
            if isinstance(channels := fields.get("image"), list) and len(channels) > 1:
                raise _build_channels_error(directory, len(channels))
            image, label = (_resolve_listed_path(directory, fields.get(key)) for key in ("image", "label"))
            if image and label:
                name = get_stem(image)
                # nnU-Net lists an image without its channel number.
                channels = [image.with_name(f"{name}_{index:04}{get_extension(image)}") for index in range(2)]
                if not image.exists() and channels[0].exists():
                    if channels[1].exists():
                        raise _build_channels_error(directory, "several")
                    image = channels[0]
                case = Case(name=name, image=str(image), label=str(label), patient=str(fields.get("patient", name)))
                if "patient" in fields:
                    case["patient_id"] = case["patient"]
                dataset.splits.setdefault(split, []).append(case)
            elif image and split == "test":
                unlabelled.append(image)
            else:
                dataset.problems.append(f'{path}: the entry {entry} needs one "image" path and one "label" path.')
        note_unlabelled(dataset, unlabelled)
    _validate_channel_names(dataset)
    return dataset


def find_nnunet(directory: Path, kind: str) -> Dataset | None:
    """Decathlon's directories with no list of cases. Image names may end in a channel number."""
    if not find_entry(directory, "imagestr"):
        return None
    dataset = Dataset(directory, "nnU-Net")
    for split, suffix in (("train", "tr"), ("test", "ts")):
        images, masks = (
            list_named_images(find_entry(directory, "images" + suffix), kind),
            list_named_masks(find_entry(directory, "labels" + suffix), kind),
        )
        if not set(images.values()) & set(masks.values()):
            images = rename_cases(images, lambda name: re.sub(r"_\d{4}$", "", name))
            counts = Counter((name, get_extension(path)) for path, name in images.items() if name in masks.values())
            if (channel_count := max(counts.values(), default=0)) > 1:
                raise _build_channels_error(directory, channel_count)
        add_pairs(dataset, split, images, masks, optional=split == "test" and not masks)
    _validate_channel_names(dataset)
    return dataset


def _validate_channel_names(dataset: Dataset) -> None:
    """Refuse volumes with several channels in one file. nnU-Net declares an RGB image as three channels too."""
    _, content = read_dataset_json(dataset.directory)
    channels = content.get("channel_names") or content.get("modality")
    kinds = (detect_input_kind(Path(case["image"])) for case in dataset.cases)
    if isinstance(channels, dict | list) and len(channels) > 1 and "ct" in kinds:
        raise _build_channels_error(dataset.directory, len(channels))


def _build_channels_error(directory: Path, channel_count: int | str) -> InputError:
    return InputError(
        f"{directory}: the dataset is multi-channel, with {channel_count} channels for each case, and a bundle takes "
        "one CT volume or one RGB image. Keep one channel, or merge a 2D image's channels into one RGB file."
    )


def _resolve_listed_path(directory: Path, value: object) -> Path | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return directory / value.replace("\\", "/") if isinstance(value, str) and value else None
