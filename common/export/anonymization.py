"""Keeps case names, and paths that may hold them, out of a packed bundle."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..bundle.card_checksums import list_bundle_files
from ..bundle.config import read_config, resolve_static_value
from ..bundle.copying import list_source_files
from ..bundle.metadata import read_weights_metadata
from ..errors import InputError
from ..io.paths import get_extension
from ..metadata import WeightsMetadata
from ..utils.package import BUNDLES_DIRECTORY

logger = logging.getLogger(__name__)

# An absolute path on any system: a whole value, or a string in an expression that is not appended to another.
LOCAL_PATH = re.compile(r"""(\$['"])?(/|~/|[A-Za-z]:[\\/]|\\\\)|\$.*[(\[,=]\s*['"](/\w|~/|[A-Za-z]:[\\/])""")
DEFAULT_CASE_LISTS: dict[str, dict[str, Any]] = {
    "train.json": {"train#dataset#data": "$@cases.checked('train')", "validate#dataset#data": "$@cases.checked('val')"},
    "evaluate.json": {"dataset#data": "$@cases.select(@split)"},
    "inference.json": {
        "dataset#data": {
            "_target_": "common.engine.list_images",
            **{argument: f"@{argument}" for argument in ("dataset_dir", "output_dir", "settings")},
        }
    },
}


def read_metadata_copies(weights: Path) -> list[WeightsMetadata]:
    """Return the metadata beside `weights`, and the copy inside them, which a user cannot have edited."""
    from ..bundle.state_dict import load_torch_file, read_embedded_metadata

    embedded = read_embedded_metadata(load_torch_file(weights), weights)
    return [read_weights_metadata(weights), *([embedded] if embedded else [])]


def list_case_names(weights: Path) -> set[str]:
    return {name for metadata in read_metadata_copies(weights) for names in metadata.split.values() for name in names}


def write_anonymous_weights(weights: Path, owner: Path | None, target: Path) -> None:
    """Write the tensors of `weights` unchanged, with metadata that identifies the cases by content alone."""
    from ..bundle.state_dict import load_torch_file
    from ..bundle.weights import save_weights

    copies = read_metadata_copies(weights)
    metadata = next((copy for copy in copies if copy.fingerprints), copies[-1])
    if metadata.split and not metadata.fingerprints:
        metadata = add_run_fingerprints(metadata, owner)
    save_weights(target, load_torch_file(weights), metadata.anonymize())


def add_run_fingerprints(metadata: WeightsMetadata, run: Path | None) -> WeightsMetadata:
    """Format 1 identifies cases by name only, so their fingerprints come from the run's dataset."""
    from ..evaluation.cases import add_fingerprints

    train = read_config(run, "train.json") if run else {}
    with suppress(InputError):
        if (dataset_dir := resolve_static_value(train.get("dataset_dir"), train)) is not None:
            metadata = add_fingerprints(metadata, Path(str(dataset_dir)))
    if not metadata.fingerprints:
        logger.warning(
            "The packed weights hold no split: their metadata has format 1, and dataset_dir in their run's train.json "
            "(%s) does not name the training data. Set it, and pack again, to keep the split.",
            train.get("dataset_dir"),
        )
    return metadata


def is_case(item: Any) -> bool:
    """Return whether a list item is the path of an image, or a mapping with one."""
    if isinstance(item, dict):
        return "_target_" not in item and bool(re.search(r"[./\\]", str(item.get("image", ""))))
    return isinstance(item, str) and get_extension(Path(item)) not in ("", item) and "*" not in item


def remove_case_lists(value: Any) -> Any:
    """Return a copy of a config value in which every list of cases is empty."""
    if isinstance(value, dict):
        return {key: remove_case_lists(item) for key, item in value.items()}
    with suppress(InputError):  # an expression that is no literal
        literal = resolve_static_value(value, {})
        if isinstance(literal, list) and any(map(is_case, literal)):
            return []
    if isinstance(value, list):
        return [] if any(map(is_case, value)) else list(map(remove_case_lists, value))
    return value


def remove_data_references(name: str, config: Any) -> Any:
    """Return the config file `name` without lists of cases, and without the paths of a run's data and inputs."""
    cleaned = remove_case_lists(config)
    if cleaned != config:
        for id, default in DEFAULT_CASE_LISTS.get(name, {}).items():
            parent = cleaned
            for key in id.split("#")[:-1]:
                parent = parent[key]
            parent["data"] = default
    if isinstance(cleaned, dict):
        cleaned |= dict.fromkeys(cleaned.keys() & {"dataset_dir", "predictions"})
    if name == "train.json":
        cleaned |= dict.fromkeys(cleaned.keys() & {"weights", "teacher"})
        cleaned["pretrained"] = str(cleaned["pretrained"]).lower() == "true"
    return cleaned


def iterate_config_strings(config: Any, id: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(config, str):
        yield id.removeprefix("#"), config
    elif isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from iterate_config_strings(value, f"{id}#{key}")


def validate_no_local_paths(bundle: Path) -> None:
    for path in list_bundle_files(bundle / "configs", "**/*.json").values():
        config = read_config(bundle, path.relative_to(bundle / "configs").as_posix())
        if remove_case_lists(config) != config:
            raise InputError(f"{path.relative_to(bundle)} holds a list of cases: remove it before packing")
        for id, text in iterate_config_strings(config):
            if LOCAL_PATH.match(text):
                raise InputError(f"{id} in {path.name} is a path on this machine, {text}: remove it before packing")


def read_searchable_text(path: Path) -> str:
    """Return a file's text in lower case, with JSON's escapes decoded."""
    text = path.read_text("utf-8", "replace")
    if path.suffix == ".json":
        with suppress(ValueError):
            text = json.dumps(json.loads(text), ensure_ascii=False)
    return text.casefold()


def contains_word(text: str, word: str) -> bool:
    return word in text and re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text) is not None


def validate_no_case_names(bundle: Path, case_names: set[str]) -> None:
    """Refuse a case name in the text that a user may have written: docs, configs, scripts and file names.

    A name identifies nobody if it is a short number, a label, or a word that edgeseg's own files use.
    """
    names = sorted(name for name in case_names if len(name) > 2 and re.search(r"[^\W\d_]|\d{6}|\d{4}\D\d", name))
    labels = read_weights_metadata(bundle / "models" / "model.pt").settings.labels
    own_files = [*list_source_files().values(), *BUNDLES_DIRECTORY.glob("*/configs/*")]
    own_text = "\n".join([*map(read_searchable_text, filter(Path.is_file, own_files)), *map(str.casefold, labels)])
    for directory in ("configs", "docs", "scripts"):
        for relative_path, path in list_bundle_files(bundle, f"{directory}/**/*").items():
            text = f"{bundle.name}/{relative_path}\n".casefold() + read_searchable_text(path)
            for name in names:
                if contains_word(text, name.casefold()) and not contains_word(own_text, name.casefold()):
                    raise InputError(
                        f"{bundle.name}/{relative_path} holds the case name {name!r}: remove it before packing"
                    )
