"""Runs a bundle's config for the `edgeseg` command, with users' text kept as typed."""

import json
import logging
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from ..bundle.config import escape_config_value, rewrite_target_package
from ..bundle.network import register_bundle_scripts
from ..errors import InputError
from ..labels import parse_labels
from ..utils.package import PACKAGE
from .options import OPTIONAL_IDS, list_overlay_ids


def run_config(bundle: Path, name: str, overlays: list[str], assignments: list[str], options: dict[str, Any]) -> None:
    """Run `configs/name` under its overlays, `ID=VALUE` assignments and options, of which None means not given."""
    for logger_name in ("monai.bundle.workflows", "ignite"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    files = [bundle / "configs" / name, *(find_overlay(bundle, overlay) for overlay in overlays)]
    workflow = ConfigWorkflow([str(file) for file in files], logging_file=False, workflow_type=None)
    parser = workflow.parser
    given = {key: value for key, value in options.items() if value is not None}
    if "labels" in given:
        given["labels"] = parse_labels(given["labels"])
    if given.get("pretrained", "true").lower() not in ("true", "false"):
        given["pretrained"] = Path(given["pretrained"]).absolute()
    if unknown := [key for key in given if key not in parser and key not in OPTIONAL_IDS]:
        raise InputError(
            f"--{unknown[0].replace('image_pixel', 'pixel').replace('_', '-')} does not apply to {bundle.name}"
        )
    changes = dict(map(parse_assignment, assignments))
    changes |= {
        key: escape_config_value(str(value) if isinstance(value, Path) else value) for key, value in given.items()
    }
    for key, value in changes.items():
        try:
            parser[key] = value
        except (KeyError, IndexError, ValueError, TypeError) as error:
            raise InputError(f"--set {key}: {name} has no such id") from error
    if "chosen" in parser:
        parser["chosen"] = [*parser["chosen"], *changes, *list_overlay_ids(files[1:])]
    parser.set(rewrite_target_package(parser.get(), PACKAGE))
    register_bundle_scripts(bundle)
    workflow.initialize()
    workflow.run()
    workflow.finalize()


def find_overlay(bundle: Path, overlay: str) -> Path:
    for path in (Path(overlay), bundle / "configs" / overlay, bundle / "configs" / f"{overlay}.json", bundle / overlay):
        if path.is_file():
            return path.resolve()
    raise InputError(f"no overlay {overlay}, here or in {bundle / 'configs'}")


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """The value is JSON, or else a string in the config's own language."""
    key, equals, text = assignment.partition("=")
    if not (key and equals):
        raise InputError(f"--set {assignment}: write it as ID=VALUE")
    try:
        return key, json.loads(text)
    except ValueError:
        return key, text
