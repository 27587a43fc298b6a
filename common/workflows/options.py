"""Guards around `python -m monai.bundle run`, which accepts any option and buries the cause of an error."""

import difflib
import inspect
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import monai.bundle
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS
from monai.utils import ensure_tuple

from ..bundle.config import read_config
from ..bundle.metadata import read_weights_metadata
from ..bundle.paths import get_metadata_path, get_weights_path
from ..bundle.weights import attach_input_transforms
from ..errors import InputError, print_error

TRACKING: Any = DEFAULT_MLFLOW_SETTINGS["configs"]
ADDED_BY_MONAI = {"_meta_", "imports", "initialize", "run", "finalize", *TRACKING}
OPTIONAL_IDS = {"overwrite"}  # honoured even where a stored config lacks them


def check_options(workflow: ConfigWorkflow) -> None:
    """Refuse an id that no config file has and nothing refers to: it is a mistyped option.

    Args:
        workflow: the workflow that is being initialized.
    """
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__":
        sys.excepthook = lambda _, error, __: print_error(error)
    workflow.run_id = workflow.run_id or "run"  # MONAI Label passes on a viewer's empty field
    config = workflow.parser.get()
    bundle = workflow.config_root_path.parent
    files = [read_config(bundle, name) for name in ("train.json", "evaluate.json", "inference.json")]
    known = {name for file in files if file.keys() <= config.keys() for name in list_config_ids(file)}
    text = json.dumps(config, default=str).replace("::", "#")
    for name in (
        list_config_ids(config)
        - known
        - ADDED_BY_MONAI
        - OPTIONAL_IDS
        - {workflow.run_id, workflow.init_id, workflow.final_id}
    ):
        if not re.search(rf"[@%]{re.escape(name)}\b", text):
            raise InputError(f"unknown option {name}{suggest_option(name, known)}")
    attach_stored_input_transforms(workflow.parser, bundle)


def attach_stored_input_transforms(parser: ConfigParser, bundle: Path) -> None:
    """Give `network_def` the input transforms of the bundle's weights, for `monai.bundle.load`."""
    weights = get_weights_path(bundle)
    if get_metadata_path(weights).is_file() and weights.is_file():
        settings = read_weights_metadata(weights).settings
        if settings.input_transforms and parser["network_def#_target_"].rpartition(".")[2] == settings.network:
            attach_input_transforms(parser.get_parsed_content("network_def"), settings)


def list_config_ids(config: dict[str, Any]) -> set[str]:
    sections = [name for name in ("train", "validate") if isinstance(config.get(name), dict)]
    return {*config, *(f"{section}#{name}" for section in sections for name in config[section])}


def suggest_option(name: str, known: Iterable[str]) -> str:
    return "".join(f": did you mean {match}?" for match in difflib.get_close_matches(name, known, n=1))


def parse_boolean_options(workflow: ConfigWorkflow) -> None:
    """From a command line, `--flag false` arrives as a string, which is true."""
    for name, value in list(workflow.parser.get().items()):
        if isinstance(value, str) and value.lower() in ("true", "false", "null"):
            workflow.parser[name] = json.loads(value.lower())
    workflow.parser.ref_resolver.reset()  # a run builds its own network, not the one for `monai.bundle.load`


def list_overridden_ids() -> set[str]:
    """Return the ids that the running `monai.bundle` command sets, even to their defaults, itself or by an overlay.

    MONAI keeps only the merged config, so they are read from that call's documented arguments. A workflow that is
    built directly, as in MONAI Label, has no such call.
    """
    calls = [call for call in inspect.stack(0) if call.frame.f_globals.get("__name__") == monai.bundle.run.__module__]
    if not calls:
        return set()
    arguments = inspect.getargvalues(calls[-1].frame)
    if arguments.keywords is None:
        raise RuntimeError(f"expected monai.bundle.{calls[-1].function} to take its overrides as keyword arguments")
    overrides = arguments.locals[arguments.keywords]
    overlays = ensure_tuple((arguments.locals | overrides).get("config_file"))[1:]
    return {*overrides, *list_overlay_ids(overlays)}


def list_overlay_ids(files: Iterable[Any]) -> list[str]:
    return [name for file in files for name in ConfigParser.load_config_file(file)]
