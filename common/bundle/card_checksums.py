"""Reads and writes a bundle's model card, with checksums that say which weights it describes and what was edited.

A card is a mapping of items: each file in `docs/`, each descriptive field of metadata.json, and each changelog entry.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..utils.atomic import atomic_write, write_json
from ..utils.hashing import compute_file_hash
from .config import read_config
from .released_cards import RELEASED_CHECKSUMS, RELEASED_WEIGHTS

Card = dict[str, Any]

CHECKSUMS_PATH = "docs/checksums.json"
CARD_FIELDS = (
    *("name", "task", "description", "authors", "copyright", "references", "eval_metrics", "weights_license"),
    *("data_source", "data_type", "image_classes", "label_classes", "pred_classes"),
)
EXCLUDED_PATTERN = re.compile(r"(^|/)(\.|__pycache__/|monailabel_train\.json)|\.log$")


def list_bundle_files(bundle: Path, pattern: str) -> dict[str, Path]:
    """Return the files that match `pattern` by their relative path, without hidden files, caches and logs."""
    files = {path.relative_to(bundle).as_posix(): path for path in sorted(bundle.glob(pattern)) if path.is_file()}
    return {name: path for name, path in files.items() if not EXCLUDED_PATTERN.search(name)}


def read_card(bundle: Path) -> Card:
    metadata = read_config(bundle, "metadata.json")
    files = list_bundle_files(bundle, "docs/**/*")
    card: Card = {name: path.read_bytes() for name, path in files.items() if name != CHECKSUMS_PATH}
    card |= {field: metadata[field] for field in CARD_FIELDS if field in metadata}
    return card | {f"changelog/{version}": text for version, text in metadata.get("changelog", {}).items()}


def write_card(bundle: Path, card: Card) -> None:
    """Write the files of `card`, and replace the descriptive fields of metadata.json with its own."""
    metadata = read_config(bundle, "metadata.json")
    metadata = {key: value for key, value in metadata.items() if key not in CARD_FIELDS or key in card}
    metadata["changelog"] = {}
    for key, value in card.items():
        if key.startswith("docs/"):
            with atomic_write(bundle / key) as temporary_path:
                temporary_path.write_bytes(value)
        elif key.startswith("changelog/"):
            metadata["changelog"][key.removeprefix("changelog/")] = value
        else:
            metadata[key] = value
    write_json(bundle / "configs" / "metadata.json", metadata)


def compute_checksum(value: Any) -> str:
    """Line endings are normalised, because a Windows checkout converts them."""
    content = value.replace(b"\r\n", b"\n") if isinstance(value, bytes) else json.dumps(value).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def write_checksums(bundle: Path, card: Card, weights: Path | None) -> None:
    """Store that `card` describes `weights`. None is for a card that was written before any weights."""
    items = {key: compute_checksum(value) for key, value in sorted(card.items())}
    write_json(bundle / CHECKSUMS_PATH, {"weights": weights and compute_file_hash(weights), "items": items})


def read_checksums(bundle: Path) -> tuple[str | None, set[str]]:
    """Return the SHA-256 of the weights that the card describes, and the checksums of its items at that time."""
    path = bundle / CHECKSUMS_PATH
    if not path.is_file():  # format 1
        return RELEASED_WEIGHTS.get(read_config(bundle, "metadata.json").get("name", "")), RELEASED_CHECKSUMS
    try:
        stored = json.loads(path.read_bytes())
        return stored["weights"], set(stored["items"].values())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a table of checksums ({error!r}): restore or delete it") from error


def describes_weights(bundle: Path, weights: Path) -> bool:
    return read_checksums(bundle)[0] == compute_file_hash(weights)


def read_edited_items(bundle: Path) -> Card:
    """Return the items that the user has changed or added since the card was shipped, generated or packed."""
    checksums = read_checksums(bundle)[1]
    return {key: value for key, value in read_card(bundle).items() if compute_checksum(value) not in checksums}
