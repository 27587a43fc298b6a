"""Copies a bundle together with a weights file, with configs and a model card that describe those weights."""

import filecmp
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..bundle.card_checksums import Card, describes_weights, read_card, read_edited_items, write_card, write_checksums
from ..bundle.config import find_existing_weights, read_bundle_settings, read_config
from ..bundle.copying import COPIED_PATTERNS, build_configs_for_settings, copy_bundle_files, set_config_settings
from ..bundle.metadata import read_weights_metadata
from ..bundle.model_card import RECIPE_IDS, TrainingSummary, build_card
from ..bundle.paths import get_metadata_path, get_weights_path
from ..bundle.weights_terms import find_weights_bundle, read_bundle_terms
from ..errors import InputError
from ..metadata import WeightsMetadata
from ..utils.atomic import copy_file, write_json
from ..utils.package import BUNDLES_DIRECTORY
from .anonymization import remove_data_references, write_anonymous_weights

logger = logging.getLogger(__name__)


def copy_with_weights(bundle: Path, weights: Path | None, target: Path, package: str, anonymous: bool = False) -> None:
    """Copy `bundle` to `target`, without its references to training data.

    `anonymous` rewrites the weights without case names. Otherwise the file is copied byte for byte.
    """
    configs = {path.name: read_config(bundle, path.name) for path in bundle.glob("configs/[!.]*.json")}
    if weights is not None:
        validate_weights(bundle, weights)
        metadata = read_weights_metadata(weights)
        configs |= build_configs_for_settings(bundle, metadata.settings, {})
        set_config_settings(configs["train.json"], metadata.settings)
    configs = {name: remove_data_references(name, config) for name, config in configs.items()}
    if weights is None:
        copy_bundle_files(bundle, target, package, configs, (*COPIED_PATTERNS, "docs/**/*"))
        return
    copy_bundle_files(bundle, target, package, configs)
    owner, copied_weights = find_owner(bundle, weights), get_weights_path(target)
    if anonymous:
        write_anonymous_weights(weights, owner, copied_weights)
    else:
        copy_file(weights, copied_weights)
        write_json(get_metadata_path(copied_weights), metadata.to_json())
    write_card(target, resolve_card(bundle, owner, weights, metadata))
    write_checksums(target, read_card(target), copied_weights)


def validate_weights(bundle: Path, weights: Path) -> None:
    from ..bundle.network import build_network
    from ..bundle.weights import load_weights

    read_weights_metadata(weights)
    settings = read_bundle_settings(bundle, weights)
    load_weights(build_network(bundle, settings), weights, settings)


def find_owner(bundle: Path, weights: Path) -> Path | None:
    """Return the bundle or run whose own weights are `weights`, or a copy of them."""
    shipped = sorted(path.parents[1] for path in BUNDLES_DIRECTORY.glob("*/models/model.pt"))
    for candidate in filter(None, (bundle, find_weights_bundle(weights), *shipped)):
        own_weights = find_existing_weights(candidate)
        if own_weights and filecmp.cmp(own_weights, weights, shallow=False):
            return candidate
    return None


def resolve_card(bundle: Path, owner: Path | None, weights: Path, metadata: WeightsMetadata) -> Card:
    """Return the existing card of `weights`, or else a generated one, with the user's edits for those weights."""
    bundle_metadata = read_config(bundle, "metadata.json")
    card = build_card(bundle.name, bundle_metadata, metadata.settings, summarize_training(owner, weights, metadata))
    if owner is not None and describes_weights(owner, weights):
        version_key = f"changelog/{bundle_metadata['version']}"
        existing = read_card(owner)
        card = existing | {version_key: existing.get(version_key, card[version_key])}
    elif owner is not None:
        card |= read_edited_items(owner)
    # The edits of a bundle with other weights describe those weights.
    return card | read_edited_items(bundle) if find_existing_weights(bundle) is None else card


def summarize_training(owner: Path | None, weights: Path, metadata: WeightsMetadata) -> TrainingSummary:
    """Training in a bundle's own directory leaves train.json unchanged, so the checkpoint takes precedence."""
    training = TrainingSummary(case_counts={split: len(names) for split, names in metadata.split.items()})
    if owner is None:
        return training
    stored_config = read_config(owner, "train.json")
    if checkpoint := read_matching_checkpoint(owner, weights):
        recipe = checkpoint["recipe"]
        ids = recipe.keys() & {*RECIPE_IDS, "optimizer", "weights", "pretrained", "teacher"}
        training.config = {id: json.loads(recipe[id]) for id in ids}
        training.config["epochs"] = checkpoint["epoch"]
        validation_names = set(metadata.split.get("val", ()))
        if validation_names and validation_names.isdisjoint(metadata.split.get("train", ())):
            training.validation_dice = checkpoint["best"]["score"]
    elif stored_config.get("dataset_dir") is not None and not (owner / "models" / "previous").exists():
        training.config = stored_config
    if training.config is not None:
        initial_owner = find_weights_bundle(Path(str(training.get_value("weights"))))
        is_stored_run = training.config.get("weights") == stored_config.get("weights")
        if is_stored_run or initial_owner is None or initial_owner.resolve() == owner.resolve():
            training.inherited_terms = read_bundle_terms(owner)
    return training


def read_matching_checkpoint(owner: Path, weights: Path) -> dict[str, Any] | None:
    """Return the checkpoint of `owner` if its best weights are `weights`."""
    from ..bundle.state_dict import load_torch_file, read_state_dict

    with suppress(InputError):  # absent or unreadable
        checkpoint = load_torch_file(owner / "eval" / "checkpoint.pt")
        best, state = checkpoint["best"].get("weights", {}), read_state_dict(weights)
        if best.keys() == state.keys() and all(value.equal(best[name].to(value)) for name, value in state.items()):
            return checkpoint
    return None
