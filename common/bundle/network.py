"""Instantiates a bundle's network without MONAI's config parser."""

import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..settings import Settings
from ..utils.package import PACKAGE
from .config import read_config, resolve_static_value, rewrite_target_package

if TYPE_CHECKING:
    import torch


def register_bundle_scripts(bundle: Path) -> None:
    """Make `scripts` mean this bundle's own code, whichever bundle was loaded before it."""
    if (bundle / "scripts").is_dir():
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]
        sys.modules["scripts"] = types.ModuleType("scripts")
        sys.modules["scripts"].__path__ = [str(bundle / "scripts")]


def build_network(bundle: Path, settings: Settings) -> "torch.nn.Module":
    """Instantiate the bundle's `network_def` without MONAI's parser."""
    import pydoc

    config = rewrite_target_package(read_config(bundle, "inference.json"), PACKAGE)
    register_bundle_scripts(bundle)

    def resolve(value: Any) -> Any:
        if isinstance(value, str) and value.startswith("$@settings."):
            return getattr(settings, value.removeprefix("$@settings."))
        return resolve_static_value(value, config)

    target = config["network_def"]["_target_"]
    network_class: Any = pydoc.locate(target) or pydoc.locate(f"monai.networks.nets.{target}")
    if network_class is None:
        raise InputError(f"cannot import {target}, the network of {bundle}")
    return network_class(**{key: resolve(value) for key, value in config["network_def"].items() if key[0] != "_"})
