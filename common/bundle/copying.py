"""Copies a bundle, with its configs rewritten for a package name and for model settings."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from ..settings import Settings
from ..utils.atomic import atomic_write, format_json
from ..utils.package import PACKAGE_DIRECTORY
from .card_checksums import CHECKSUMS_PATH, list_bundle_files, read_edited_items, write_card, write_checksums
from .config import escape_config_value, read_config, resolve_static_value, rewrite_target_package
from .input_description import describe_input, describe_output_steps
from .model_card import TrainingSummary, build_card

COPIED_PATTERNS = ("LICENSE*", "NOTICE*", "configs/**/*", "scripts/**/*")


def list_source_files() -> dict[str, Path]:
    files = {path.relative_to(PACKAGE_DIRECTORY).as_posix(): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    return {name: files[name] for name in sorted(files) if not name.startswith("bundles/")}


def compute_package_name() -> str:
    """Return a package name that is unique to this version of the code, so that versions can share a process."""
    contents = [(name, path.read_bytes()) for name, path in list_source_files().items()]
    return f"edgeseg_{hashlib.sha256(ascii(contents).encode()).hexdigest()[:12]}"


def copy_bundle(source: Path, target: Path, package: str, configs: dict[str, Any] | None = None) -> None:
    """Copy a bundle without its weights and outputs, with its code renamed to `package`.

    With `configs`, which replace the source's own, the copy is a training run, and gets a model card of its own.
    """
    if configs is None:
        # Not atomic: the lock of an atomic write needs filelock, which the wheel's build does not have.
        for name, content in read_bundle_files(source, package, {}, (*COPIED_PATTERNS, "docs/**/*")):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)
        return
    edits = read_edited_items(target) if (target / CHECKSUMS_PATH).is_file() else {}  # a run that starts again
    copy_bundle_files(source, target, package, configs)
    metadata, settings = (
        read_config(target, "metadata.json"),
        parse_config_settings(read_config(target, "inference.json")),
    )
    # `--resume` identifies the recipe by the name and the version.
    training = TrainingSummary(read_config(target, "train.json"))
    card = build_card(metadata.get("name", source.name), metadata, settings, training)
    write_card(target, card | edits)
    write_checksums(target, card, None)


def copy_bundle_files(
    source: Path, target: Path, package: str, configs: dict[str, Any], patterns: tuple[str, ...] = COPIED_PATTERNS
) -> None:
    for name, content in read_bundle_files(source, package, configs, patterns):
        with atomic_write(target / name) as temporary_path:
            temporary_path.write_bytes(content)


def read_bundle_files(
    source: Path, package: str, configs: dict[str, Any], patterns: tuple[str, ...]
) -> Iterator[tuple[str, bytes]]:
    """Yield the files that match `patterns`, and the code too unless `package` is the installed name."""
    files = {name: path for pattern in patterns for name, path in list_bundle_files(source, pattern).items()}
    if package != "edgeseg":
        files |= {f"{package}/{name}": path for name, path in list_source_files().items()}
    for name, path in files.items():
        if path.parent == source / "configs" and path.suffix == ".json":
            config = configs[path.name] if path.name in configs else read_config(source, path.name)
            yield name, format_json(rewrite_target_package(config, package)).encode()
        else:
            yield name, path.read_bytes()


def parse_config_settings(config: dict[str, Any]) -> Settings:
    """Return the settings that a config's `settings` block gives when there are no weights."""
    values = {key: value for key, value in config["settings"].items() if key[0] != "_" and key != "weights"}
    return Settings(**resolve_static_value(values, config))


def set_config_settings(config: dict[str, Any], settings: Settings) -> None:
    """Write into the `settings` block each field that it has or that differs from the default, following `@field`."""
    block, values = config["settings"], asdict(settings)
    for field in fields(settings):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name != "network" and (field.name in block or values[field.name] != default):  # see network_def
            target = config if block.get(field.name) == f"@{field.name}" else block
            target[field.name] = escape_config_value(json.loads(json.dumps(values[field.name])))


def build_configs_for_settings(bundle: Path, settings: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the bundle's metadata and prediction configs, with `changes`, for weights with `settings`."""
    configs = {name: read_config(bundle, name) | changes for name in ("inference.json", "evaluate.json")}
    for config in configs.values():
        set_config_settings(config, settings)
    metadata = read_config(bundle, "metadata.json")
    data_format = metadata["network_data_format"]
    data_format["inputs"]["image"] = describe_input(settings)
    names = {str(id): escape_config_value(name) for name, id in settings.labels.items()}
    data_format["outputs"]["pred"] |= {
        "spatial_shape": [settings.image_size] * 2,
        "num_channels": settings.out_channels,
        "channel_def": {"0": "background"} | names,
        "postprocessing": describe_output_steps(settings),
    }
    return configs | {"metadata.json": metadata}
