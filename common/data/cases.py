"""Cases (an image with its mask) and datasets: their types, content hashes and decoding."""

import hashlib
import json
import time
import zlib
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from ..errors import InputError
from ..io.images import Image, Volume
from ..io.input_files import list_input_files
from ..io.masks import read_mask
from ..io.paths import find_dicom_directories, get_extension, list_visible_entries
from ..io.reading import read_image
from ..io.scale import override_pixel_size
from ..io.validation import format_shape, wrap_read_errors
from ..labels import IGNORE_NAME, SYNAPSE_LABELS, Labels, build_id_map_by_name, get_ignore_id, normalize_label_name
from ..utils.hashing import compute_file_hash

TIMESTAMP_RESOLUTION_NS = 50_000_000  # A file that changed more recently can change again with the same timestamp.


class Case(TypedDict):
    name: str
    image: str
    label: str
    patient: str  # equal for all cases of one patient
    patient_id: NotRequired[str]  # as dataset.json declares it
    label_ids: NotRequired[dict[str, int]]  # the names of the mask's ids, where the dataset declares them
    annotated: NotRequired[list[str]]  # the structures that were annotated; others may lie in the background
    pixel_size: NotRequired[float]  # µm, in place of the image file's
    slices: NotRequired[list[str]]  # the files of a volume that is stored slice by slice; "image" is the first
    dataset: NotRequired[str]  # the layout's name; `Cases.select` sets this key and the next two
    split: NotRequired[str]
    excluded_count: NotRequired[int]  # cases omitted from the split because the weights were trained on them


@dataclass
class Dataset:
    """`splits` are as the directory gives them. Cases that it does not assign are under "train"."""

    directory: Path
    layout: str
    splits: dict[str, list[Case]] = field(default_factory=dict)
    labels: dict[str, int] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    published: bool = False
    test_fraction: float = 0  # of the training cases, where the publisher's protocol draws its test split from them

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.splits.values() for case in cases]


def compute_case_digest(case: Case) -> str:
    """Return a short hash of the case's name and of a sample of its image's bytes, as `WeightsMetadata` stores it."""
    image = Path(case["image"])
    try:
        file = max(filter(Path.is_file, image.rglob("*"))) if image.is_dir() else image
        with file.open("rb") as stream:
            stream.seek(file.stat().st_size // 2)
            return f"{zlib.crc32(ascii(case['name']).encode() + stream.read(65536)):08x}"
    except (OSError, ValueError):  # Decoding the case reports the cause.
        return ""


def compute_case_content_hash(case: Case) -> str:
    """Return a hash of all that `read_case` reads from `case`, without decoding it.

    It does not depend on the case's name or location. Only "image" and "label" are required.
    """
    image_hashes = [_hash_input(Path(path)) for path in case.get("slices", [case["image"]])]
    mask = Path(case["label"])
    mask_hashes = _hash_input(mask)
    label_names = [path.name for path in list_visible_entries(mask)] if mask.is_dir() else None
    content: list[object] = [image_hashes, mask_hashes, label_names, case.get("label_ids"), case.get("annotated")]
    content += [case["pixel_size"]] if "pixel_size" in case else []
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _hash_input(path: Path) -> list[str]:
    with wrap_read_errors(path):
        files = [path]
        if path.is_dir():
            directories = dict.fromkeys([path, *find_dicom_directories(path)])
            files = [file for directory in directories for file in list_visible_entries(directory) if file.is_file()]
        return [get_extension(part) + _hash_file(part) for file in files for part in list_input_files(file)]


def _hash_file(path: Path) -> str:
    stat = path.stat()
    if abs(time.time_ns() - stat.st_ctime_ns) < TIMESTAMP_RESOLUTION_NS:
        return compute_file_hash(path)
    return _hash_file_version(str(path), (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=2**17)
def _hash_file_version(path: str, version: tuple[int, ...]) -> str:
    return compute_file_hash(Path(path))


def split_ignore_label(labels: Labels) -> tuple[dict[str, int], int | None]:
    """Return `labels` without the ignore label, and that label's id if there is one."""
    others = {name: value for name, value in labels.items() if normalize_label_name(name) != IGNORE_NAME}
    return others, next((value for name, value in labels.items() if name not in others), None)


def declare_ignore_id(dataset: Dataset, labels: Labels, ignore_id: int) -> None:
    """Mark `ignore_id` as ignored in every mask. Masks whose ids have no names hold those of `labels`."""
    default_ids = SYNAPSE_LABELS if labels.items() <= SYNAPSE_LABELS.items() else labels
    for case in dataset.cases:
        named = split_ignore_label(case.get("label_ids", {}))[0] or default_ids
        case["label_ids"] = {name: value for name, value in named.items() if value != ignore_id}
        case["label_ids"][IGNORE_NAME] = ignore_id


def read_case(case: Case, kind: str, labels: Labels) -> tuple[Image, np.ndarray]:
    """Return the image, and its mask in the ids of `labels` with `get_ignore_id(labels)` at ignored pixels.

    Only "image" and "label" are required.
    """
    ids = _build_id_map(case, kind, labels)
    image = read_case_image(case, kind)
    if "slices" in case and isinstance(image, Volume):
        first = replace(image, pixels=image.pixels[:1])
        mask = np.empty(image.shape, np.uint8)
        for index, path in enumerate(case["slices"]):
            mask[index] = read_mask(path, first, labels, ids)[0]
    else:
        mask = read_mask(case["label"], image, labels, ids)
    if list_unannotated_labels(case, labels):
        mask = np.where(mask == 0, np.uint8(get_ignore_id(labels)), mask)
    return image, mask


def read_case_image(case: Case, kind: str) -> Image:
    first = override_pixel_size(read_image(case["image"], kind), case.get("pixel_size"))
    if "slices" not in case or not isinstance(first, Volume):
        return first
    slice_shape = (1, *first.shape[1:])
    pixels = np.empty((len(case["slices"]), *first.shape[1:]), first.pixels.dtype)
    for index, path in enumerate(case["slices"]):
        image = read_image(path, kind)
        if image.shape != slice_shape:
            raise InputError(
                f"{path}: expected one slice of shape {format_shape(slice_shape)}, found {format_shape(image.shape)}. "
                "Download the dataset again."
            )
        pixels[index] = image.pixels[0]
    return replace(first, pixels=pixels)


def list_unannotated_labels(case: Case, labels: Labels) -> list[str]:
    annotated = set(map(normalize_label_name, case.get("annotated", labels)))
    return [name for name in labels if normalize_label_name(name) not in annotated]


def _build_id_map(case: Case, kind: str, labels: Labels) -> dict[int, int] | None:
    """Return the map from the mask's ids to those of `labels`, or None where the mask's ids have no names."""
    if not (file_ids := case.get("label_ids")):
        return None
    named, ignore_id = split_ignore_label(file_ids)
    ignored = {} if ignore_id is None else {ignore_id: get_ignore_id(labels)}
    if kind == "picture" and len(labels) == 1 >= len(named) and not list_unannotated_labels(case, labels):
        # A binary mask: the names need not agree, and any encoding is accepted.
        return dict.fromkeys((named or labels).values(), *labels.values()) | ignored if ignored else None
    if "annotated" in case:  # A viewer numbers segments by their order, so only names identify them.
        model_ids = {normalize_label_name(name): value for name, value in labels.items()}
        return {value: model_ids.get(normalize_label_name(name), 0) for name, value in named.items()} | ignored
    return build_id_map_by_name(file_ids if named else {**labels, **file_ids}, labels)
