"""The licence terms that fine-tuned weights inherit from their initial weights."""

from pathlib import Path

from ..utils.hashing import compute_file_hash
from ..utils.package import BUNDLES_DIRECTORY
from .card_checksums import read_checksums, read_edited_items
from .config import read_config
from .released_cards import RELEASED_WEIGHTS, RELEASED_WEIGHTS_LICENSE

UNSTATED_LICENSE = "The trainer of these weights has not stated a licence for them."
INHERITED_PREFIX = "Fine-tuned from "


def format_inherited_terms(source: str, terms: str | None = None) -> str:
    return f"{INHERITED_PREFIX}{source}, whose terms carry over" + (f": {terms}" if terms else ".")


def find_weights_bundle(weights: Path) -> Path | None:
    """Return the bundle or run whose `models/` directory holds `weights`."""
    directory = weights.absolute().parent
    is_bundle = directory.name == "models" and (directory.parent / "configs" / "metadata.json").is_file()
    return directory.parent if is_bundle else None


def read_bundle_terms(bundle: Path) -> str | None:
    """Return the terms that a fine-tune of the bundle's weights inherits, or None if it states none."""
    metadata, weights_hash = read_config(bundle, "metadata.json"), read_checksums(bundle)[0]
    terms = metadata.get("weights_license")
    if terms is None and weights_hash in RELEASED_WEIGHTS.values():
        terms = RELEASED_WEIGHTS_LICENSE
    if not isinstance(terms, str) or terms == UNSTATED_LICENSE:
        return None
    if terms.startswith(INHERITED_PREFIX):
        return terms
    if weights_hash is not None:
        return format_inherited_terms(f"the weights of {metadata.get('name', bundle.name)}", terms)
    return format_inherited_terms("earlier weights", terms) if "weights_license" in read_edited_items(bundle) else None


def find_inherited_terms(initial_weights: Path) -> str | None:
    """Shipped weights are recognised by their content, so that a copy of the file has their terms too."""
    if not initial_weights.is_file():
        return None
    weights_hash = compute_file_hash(initial_weights)
    for bundle in sorted(path.parents[1] for path in BUNDLES_DIRECTORY.glob("*/configs/metadata.json")):
        if read_checksums(bundle)[0] == weights_hash:
            return read_bundle_terms(bundle)
    for name, released_hash in RELEASED_WEIGHTS.items():
        if released_hash == weights_hash:
            return format_inherited_terms(f"the weights of {name}", RELEASED_WEIGHTS_LICENSE)
    owner = find_weights_bundle(initial_weights)
    return read_bundle_terms(owner) if owner else None
