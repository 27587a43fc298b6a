"""Reads a bundle's configs without MONAI's parser."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..settings import Settings
from .metadata import read_weights_metadata, trained_settings
from .paths import get_weights_path

PACKAGE_PREFIX = re.compile(r"^(common|edgeseg|edgeseg_[0-9a-f]+)\.")


def read_config(bundle: Path, name: str) -> dict[str, Any]:
    path = bundle / "configs" / name
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    return config


def escape_config_value(value: Any) -> Any:
    """Quote users' text where MONAI's parser would rewrite or evaluate it."""
    text = ascii(value)
    if not re.search(r"[@#$%]|::|_target_", text):
        return value
    return "$" + re.sub(r"[@#]|:(?=:)", lambda match: f"\\x{ord(match[0]):02x}", text)


def resolve_static_value(value: Any, config: dict[str, Any]) -> Any:
    """The value of a config entry that is plain, escaped, or a reference or macro to such an entry."""
    if isinstance(value, list):
        return [resolve_static_value(item, config) for item in value]
    if isinstance(value, dict):
        return {key: resolve_static_value(item, config) for key, item in value.items()}
    if not isinstance(value, str) or not value.startswith(("$", "@", "%")):
        return value
    try:
        if value.startswith("$"):
            return ast.literal_eval(value[1:])
        found: Any = config
        for key in re.split("#|::", value[1:]):
            found = found[key]
    except (SyntaxError, ValueError, KeyError) as error:
        raise InputError(f"only `python -m monai.bundle run` can evaluate {value!r}: write a plain value") from error
    return resolve_static_value(found, config)


def read_bundle_settings(bundle: Path, weights: Path | None = None) -> Settings:
    """The settings that `weights` were trained with, or else the bundle's own."""
    config = read_config(bundle, "inference.json")
    defaults = {key: value for key, value in config["settings"].items() if key[0] != "_" and key != "weights"}
    settings = trained_settings(weights, **resolve_static_value(defaults, config))
    validate_network_arguments(weights, config)
    return settings


def get_network_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a config's `network_def` that do not come from the settings."""
    arguments = {key: value for key, value in config["network_def"].items() if key[0] != "_"}
    return {
        key: resolve_static_value(value, config)
        for key, value in arguments.items()
        if not str(value).startswith("$@settings.")
    }


def validate_network_arguments(weights: Path | None, config: dict[str, Any]) -> None:
    """Strict loading does not notice an argument that changes no shape, such as an activation."""
    if weights is not None and weights.is_file():
        trained, given = read_weights_metadata(weights).arguments, get_network_arguments(config)
        if trained != given:
            raise InputError(
                f"the weights {weights} were trained with the network arguments {trained}, but this bundle has "
                f"{given}: use the run directory that they were trained in"
            )


def get_configured_weights_path(bundle: Path) -> Path:
    """`models/model.pt`, unless inference.json has been changed to name another file."""
    config = read_config(bundle, "inference.json")
    if config["weights"] == "$os.path.join(@bundle_root, 'models', 'model.pt')":
        return get_weights_path(bundle)
    return Path(resolve_static_value(config["weights"], config))


def rewrite_target_package(config: Any, package: str, key: str = "") -> Any:
    """A copy of a config that names our code as `package`, and looks for code no further than its own bundle."""
    if isinstance(config, dict):
        return {key: rewrite_target_package(value, package, key) for key, value in config.items()}
    if isinstance(config, list):
        return [rewrite_target_package(value, package) for value in config]
    if key == "import_code":
        return "$sys.path.insert(0, @bundle_root)"
    return PACKAGE_PREFIX.sub(f"{package}.", config) if key.endswith("_target_") else config


def find_existing_weights(bundle: Path) -> Path | None:
    path = get_configured_weights_path(bundle)
    return path if path.exists() else None
