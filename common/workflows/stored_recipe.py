"""Lets a bundle's current train.json resume a checkpoint that release fd6961b wrote with the config of its time."""

import ast
import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from ..bundle.config import escape_config_value, rewrite_target_package
from ..bundle.migrations import migrate_settings_repr
from ..bundle.state_dict import load_torch_file
from ..settings import STORED_CONFIG_IDS
from ..training.checkpoint import CHECKPOINT_NAME, NON_RECIPE_IDS
from ..utils.package import PACKAGE


def restore_stored_recipe(parser: ConfigParser, original: dict[str, Any]) -> None:
    """Replace the defaults of `original` by the checkpoint's recipe. The user's own changes stay."""
    path = Path(str(parser.get_parsed_content("output_dir"))) / CHECKPOINT_NAME
    if not parser.get_parsed_content("resume") or not path.exists() or "callers" in original:  # a format 1 config
        return
    recipe = load_torch_file(path)["recipe"]
    if "callers" not in recipe:
        return
    defaults = ConfigParser(deepcopy(original))
    defaults.resolve_macro_and_relative_ids()  # as `parser` has done, which also rewrites `#` as `::`
    config, original = parser.get(), rewrite_target_package(defaults.get(), PACKAGE)
    ids = recipe.keys() - {"settings", "data", "number of processes"}
    stored = {id: json.loads(recipe[id].replace('"_target_": ".', f'"_target_": "{PACKAGE}.')) for id in ids}
    call: Any = ast.parse(migrate_settings_repr(recipe["settings"]), mode="eval").body
    settings = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    stored |= {id: escape_config_value(settings[id]) for id in STORED_CONFIG_IDS if id in config}
    merged = {id: value for id, value in config.items() if id in NON_RECIPE_IDS or id not in original}
    for id, value in stored.items():
        merged[id] = apply_changes(original.get(id), rewrite_target_package(config.get(id), PACKAGE), value)
    parser.set(merged)


def apply_changes(before: Any, after: Any, target: Any) -> Any:
    """Return `target` with the changes that lead from `before` to `after`."""
    if before == after:
        return target
    if not all(isinstance(value, dict) for value in (before, after, target)):
        return after
    changed = [key for key in after if after[key] != before.get(key)]
    return target | {key: apply_changes(before.get(key), after[key], target.get(key)) for key in changed}
