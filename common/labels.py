"""Label parsing, and the tables from a file's ids to a model's ids and class indices."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .errors import InputError
from .utils.text import normalize_name

Labels = Mapping[str, int]

IGNORE_NAME = "ignore"  # nnU-Net's label for pixels that losses and scores leave out
IGNORE_CLASS = 255

SYNAPSE_LABELS = {
    "aorta": 1,
    "gallbladder": 2,
    "left_kidney": 3,
    "right_kidney": 4,
    "liver": 5,
    "pancreas": 6,
    "spleen": 7,
    "stomach": 8,
}


def normalize_label_name(name: str) -> str:
    """Return one key for all spellings of a name: 'left_kidney', 'Left Kidney' and 'kidney-left'."""
    return " ".join(sorted(re.split(r"[\s_-]+", normalize_name(name).strip()))).replace("bladder gall", "gallbladder")


def format_labels(labels: Labels) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())


def build_default_id_map(labels: Labels) -> dict[int, int]:
    """Map file ids to label ids for a file that does not name its ids. Omitted Synapse organs map to 0."""
    ids = {value: value for value in labels.values()}
    if labels.items() <= SYNAPSE_LABELS.items():
        ids = dict.fromkeys(SYNAPSE_LABELS.values(), 0) | ids
    return ids


def build_id_map_by_name(named: Labels, labels: Labels) -> dict[int, int]:
    """Map file ids to label ids for files whose ids are `named`.

    If one set of names is a subset of the other, ids are matched by name. Otherwise `labels` renames the ids.
    """
    file_ids = {normalize_label_name(name): value for name, value in named.items()}
    model_ids = {normalize_label_name(name): value for name, value in labels.items()}
    ignored = (
        {file_ids.pop(IGNORE_NAME): get_ignore_id(labels)} if IGNORE_NAME in file_ids.keys() - model_ids.keys() else {}
    )
    if model_ids.keys() <= file_ids.keys() or file_ids.keys() <= model_ids.keys():
        return {value: model_ids.get(name, 0) for name, value in file_ids.items()} | ignored
    if any(file_ids[name] != model_ids[name] for name in model_ids.keys() & file_ids.keys()):
        raise InputError(
            f"The dataset's labels ({format_labels(named)}) contradict the model's ({format_labels(labels)}). "
            "Use the dataset's names, or some of them."
        )
    return {value: value for value in labels.values()} | ignored


def match_label_names(names: Collection[str], labels: Labels) -> list[tuple[str, int]]:
    """Return each segment or file name that matches a label, with the label's id, in the order of `labels`.

    A label may be absent, and other structures may be present. Both at once is likely a misspelling.
    """
    matched = [
        (name, value)
        for label, value in labels.items()
        for name in names
        if normalize_label_name(name) == normalize_label_name(label)
    ]
    missing = [label for label, value in labels.items() if value not in dict(matched).values()]
    known = {normalize_label_name(name) for name in (*labels, *SYNAPSE_LABELS, "background")}
    unknown = [name for name in names if normalize_label_name(name) not in known]
    if missing and unknown:
        raise InputError(
            f"no segment or file is named {', '.join(missing)}, and these names match no label: "
            f"{', '.join(unknown[:10])}. Rename or remove them, or give their names with --labels."
        )
    return matched


def parse_labels(labels: Any) -> dict[str, int]:
    """Return a mapping from name to id, without the background.

    `labels` is `a,b`, `a=3,b=7`, a list of such items, a mapping from name to id (nnU-Net), or a mapping from id to
    name (Decathlon, a bundle's `channel_def`). The last is sorted by id, and the others keep their order. In a
    mapping, id 0 is the background under any name.
    """
    pairs = _parse_label_mapping(labels) if isinstance(labels, Mapping) else _parse_label_items(labels)
    parsed = {name: value for name, value in pairs if name.lower() not in ("", "background") and 0 < value < 256}
    if not pairs or len(set(parsed.values())) != len(pairs):
        raise InputError(
            f"labels {labels!r}: expected a unique name and a unique id from 1 to 255 for each label, "
            "and id 0 for the background"
        )
    return parsed


def _parse_label_mapping(labels: Mapping[Any, Any]) -> list[tuple[str, int]]:
    # In {"5": 2}, which `parse_labels` itself can return, the key is a name.
    if all(_parse_id(key) >= 0 and isinstance(name, str) for key, name in labels.items()):
        pairs = sorted(((name.strip(), _parse_id(key)) for key, name in labels.items()), key=lambda pair: pair[1])
    else:
        pairs = [(str(name).strip(), _parse_id(value)) for name, value in labels.items()]
    return [(name, value) for name, value in pairs if value != 0]


def _parse_label_items(labels: Any) -> list[tuple[str, int]]:
    items = list(labels) if isinstance(labels, list | tuple) else str(labels).split(",")
    items = [str(item).strip() if isinstance(item, str | int | float) else "" for item in items]
    if all("=" in item for item in items):
        pairs = [(name.strip(), _parse_id(value)) for name, _, value in (item.rpartition("=") for item in items)]
    elif any("=" in item for item in items):
        raise InputError(f"labels {labels!r}: give an id to every label, as in a=3,b=7, or to none, as in a,b")
    else:
        pairs = [(item, value) for value, item in enumerate(items, int(items[0].lower() != "background"))]
    return [(name, value) for name, value in pairs if (name.lower(), value) != ("background", 0)]


def _parse_id(value: Any) -> int:
    """Return the integer in `3`, `"3"` or `"3.0"`, or -1 for any other value."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else -1


def get_ignore_id(labels: Labels) -> int:
    """Return the id that marks ignored pixels in a reference mask in memory: the highest that no label uses."""
    return max(set(range(256)) - set(labels.values()))


def build_class_table(labels: Labels) -> list[int]:
    """Return the class index of each id from 0 to 255. The ignore id maps to IGNORE_CLASS, and unknown ids to 0."""
    classes = {get_ignore_id(labels): IGNORE_CLASS, 0: 0} | {
        value: index for index, value in enumerate(labels.values(), 1)
    }
    return [classes.get(value, 0) for value in range(256)]
