"""Reads a dataset's dataset.json."""

import json
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...labels import IGNORE_NAME, parse_labels
from ..cases import Dataset, split_ignore_label
from .pairing import find_entry


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json handles UTF-16 and byte order marks itself.
        content = json.loads(path.read_bytes(), object_pairs_hook=_build_json_object)
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not Unicode. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read it as JSON ({error}). Correct that, and write paths with /.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: it is not a JSON object. Expected {{...}}, found a {type(content).__name__}.")
    return content


def read_dataset_json(directory: Path) -> tuple[Path | None, dict[str, Any]]:
    """Return the path of the directory's dataset.json, and its content with keys in lower case."""
    if not (path := find_entry(directory, "dataset.json")):
        return None, {}
    return path, {key.lower(): value for key, value in read_json_object(path).items()}


def read_dataset_labels(directory: Path) -> dict[str, int] | None:
    """Return the labels in order of id, from Decathlon's form ({"1": "liver"}), nnU-Net's ({"liver": 1}) or a list."""
    path, content = read_dataset_json(directory)
    if not (labels := content.get("labels")):
        return None
    requirement = 'every name needs one id of its own from 1 to 255, as in "labels": {"0": "background", "1": "liver"}'
    if isinstance(labels, dict):
        labels = {name: ids[0] if isinstance(ids, list) and len(ids) == 1 else ids for name, ids in labels.items()}
        if regions := [f"{name}={ids}" for name, ids in labels.items() if isinstance(ids, list)]:
            raise InputError(
                f"{path}: the labels are region-based ({', '.join(regions)}), and a model's labels cannot overlap. "
                f"Name the ids themselves: {requirement}."
            )
    try:
        parsed = parse_labels(labels if isinstance(labels, dict | list) else {})
    except InputError:
        raise InputError(
            f"{path}: cannot use the labels {labels}. Id 0 is the background, and {requirement}."
        ) from None
    return dict(sorted(parsed.items(), key=lambda item: item[1]))


def attach_labels(dataset: Dataset) -> None:
    """Name the masks' ids as dataset.json does. A mask's own segment list takes precedence."""
    if not (labels := read_dataset_labels(dataset.directory)):
        return
    named, ignore_id = split_ignore_label(labels)
    dataset.labels = named or None
    ignored = {} if ignore_id is None else {IGNORE_NAME: ignore_id}
    for case in dataset.cases:
        if "annotated" not in case or "label_ids" not in case:
            case["label_ids"] = (named or case.get("label_ids", {})) | ignored


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
        content[key] = value
    return content
