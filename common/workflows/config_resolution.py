"""Resolves the values of train.json that depend on the options, the initial weights and the dataset."""

import json
import logging
import operator
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import monai.transforms
from monai.bundle import ConfigParser
from monai.transforms import RandomizableTrait

from ..bundle.config import escape_config_value, read_config, resolve_static_value, rewrite_target_package
from ..bundle.metadata import read_weights_metadata
from ..bundle.paths import resolve_weights
from ..data.cases import split_ignore_label
from ..data.layouts.detection import find_dataset, require_dataset_directory
from ..data.phantoms import write_phantoms
from ..errors import InputError
from ..labels import IGNORE_NAME, parse_labels
from ..settings import CT_SETTING_IDS, STORED_CONFIG_IDS
from ..training.object_sizes import measure_object_diameter
from ..transforms.validation import is_intensity_transform
from ..utils.distributed import get_world_size
from ..utils.package import PACKAGE_DIRECTORY
from .options import list_overridden_ids

logger = logging.getLogger(__name__)


def resolve_config(parser: ConfigParser, source: Path, original: dict[str, Any]) -> None:
    """Write into the config all that depends on how the run was started, on its weights and on its data."""
    chosen = {
        *parser["chosen"],
        *list_overridden_ids(),
        *(name for name in original if parser.get().get(name) != original[name]),
    }
    parser["chosen"] = [name for name in STORED_CONFIG_IDS if name in chosen]
    parser["settings#weights"] = None  # whatever lies in models/ is about to be replaced
    replace_checkpoint_loader(parser)
    if parser["weights"] is not None:
        parser["weights"] = escape_config_value(str(resolve_weights(str(parser.get_parsed_content("weights")))))
    if parser["dataset_dir"] is None and isinstance(parser["train#dataset#data"], str):
        configure_phantom_run(parser, source.name, chosen)
    inherit_model_settings(parser)
    extract_ignore_label(parser)
    resolve_object_settings(parser)
    extract_input_transforms(parser)
    validate_integer_options(parser)
    for name, argument in list(parser["network_def"].items()):
        if name[0] != "_" and not str(argument).startswith("$@settings."):  # prediction reads plain values only
            parser[f"network_def#{name}"] = json.loads(json.dumps(parser.get_parsed_content(f"network_def#{name}")))
    if parser["run_dir"] is None:
        networks = (
            rewrite_target_package(config["network_def"], "")
            for config in (parser.get(), read_config(source, "inference.json"))
        )
        if operator.ne(*networks):  # the bundle's inference.json could not load these weights
            parser["run_dir"] = f"runs/{source.name}_{parser.get_parsed_content('settings').network}"
        elif Path(str(parser.get_parsed_content("bundle_root"))).resolve().is_relative_to(PACKAGE_DIRECTORY):
            parser["run_dir"] = f"runs/{source.name}"  # nothing is written into the installed package


def replace_checkpoint_loader(parser: ConfigParser) -> None:
    """MONAI Label asks to fine-tune by adding a loader that ignores wrong keys. Load strictly in its place."""
    first, *others = parser["train#handlers"]
    if isinstance(first, dict) and first.get("_target_") == "CheckpointLoader" and first.get("strict") is False:
        parser["weights"], parser["train#handlers"] = escape_config_value(first["load_path"]), others


def configure_phantom_run(parser: ConfigParser, name: str, chosen: set[str]) -> None:
    if get_world_size() > 1:
        raise InputError("no data is named: give --dataset_dir")
    parser.update({key: value for key, value in parser["demo"].items() if key not in chosen})
    run_dir = parser.get_parsed_content("run_dir") or f"runs/{name}_phantoms_{time.strftime('%Y%m%d_%H%M%S')}"
    data = Path(str(run_dir)).resolve() / "phantoms"
    write_phantoms(data, parser["settings#kind"], parse_labels(parser.get_parsed_content("labels")))
    parser.update({"run_dir": escape_config_value(str(run_dir)), "dataset_dir": escape_config_value(str(data))})
    logger.info("No --dataset_dir was given, so this trains a small network on generated phantoms, in %s", run_dir)


def inherit_model_settings(parser: ConfigParser) -> None:
    """A setting that the user has not chosen comes from `dataset.json`, else from the weights to fine-tune."""
    weights, dataset_dir, found = parser.get_parsed_content("weights"), parser.get_parsed_content("dataset_dir"), {}
    if weights is not None:
        found = asdict(read_weights_metadata(Path(str(weights))).settings)
    trained_labels = found.get("labels")
    if dataset_dir is not None:
        dataset = find_dataset(require_dataset_directory(dataset_dir), parser["settings#kind"])
        found |= {"labels": dataset.labels} if dataset.labels else {}
    for name in STORED_CONFIG_IDS:
        if name in found and name not in parser["chosen"] and (id := find_setting_id(parser, name)):
            parser[id] = escape_config_value(found[name])
    if "component_rules" not in parser["chosen"] and (id := find_setting_id(parser, "component_rules")):
        # The rules describe the labels that they came with, so other labels get none unless the user asks.
        rules = parser.get_parsed_content(id, default={})
        if parse_labels(parser.get_parsed_content("labels")).keys() - {IGNORE_NAME} != (trained_labels or rules).keys():
            parser[id] = {}


def find_setting_id(parser: ConfigParser, name: str) -> str | None:
    """Return the config id that holds a setting. A format 1 config has no top-level id for the newer CT settings."""
    if name in parser:
        return name
    return (
        f"settings#{name}" if name in CT_SETTING_IDS and parser["settings#kind"] == "ct" and parser["weights"] else None
    )


def extract_ignore_label(parser: ConfigParser) -> None:
    """Move an ignore label from the model's labels to `cases`, since it describes the masks."""
    labels, ignore_id = split_ignore_label(parse_labels(parser.get_parsed_content("labels")))
    if ignore_id is not None:
        require_dataset_directory(parser.get_parsed_content("dataset_dir"))
        parser["labels"], parser["cases#ignore_id"] = escape_config_value(labels), ignore_id


def resolve_object_settings(parser: ConfigParser) -> None:
    """Turn off the histology settings that do not apply and were not chosen, and measure `object_diameter`."""
    if "instance_radius" not in parser:
        return
    value = parser.get_parsed_content
    is_tiled, has_one_label = value("scale") is not None, len(parse_labels(value("labels"))) == 1
    for name, applies in (("pixel_size", is_tiled), ("instance_radius", is_tiled and has_one_label)):
        if not applies and name not in parser["chosen"]:
            parser[name] = None
    if value("pixel_size") is not None and not is_tiled:
        raise InputError(f"pixel_size {value('pixel_size')} needs a scale, not null, which resizes whole images")
    if value("instance_radius") is not None and not has_one_label:
        raise InputError(f"instance_radius needs one label, not {', '.join(parse_labels(value('labels')))}")
    if value("image_pixel_size", default=None) is not None:
        require_dataset_directory(value("dataset_dir"))
        parser["cases#pixel_size"] = value("image_pixel_size")
        if is_tiled and value("pixel_size") is None and "pixel_size" not in parser["chosen"]:
            parser["pixel_size"] = value("image_pixel_size")  # The initial weights record none.
    if value("instance_radius") is None:
        parser["object_diameter"] = None
        return
    # The loss sees only the class channel. An overlay that predates the distance channel counts it as `out_channels`.
    parser["loss"] = json.loads(json.dumps(parser["loss"]).replace("settings.out_channels", "settings.class_channels"))
    if value("dataset_dir") is not None and "object_diameter" not in parser["chosen"]:
        cases = value("cases")
        diameter = measure_object_diameter(cases.dataset.splits.get("train", []), cases.settings)
        # Fine-tuned weights still find the objects of the initial ones, which a small dataset may lack.
        initial = read_weights_metadata(Path(str(value("weights")))).settings if cases.has_weights else None
        inherited = initial.object_diameter if initial and initial.labels == cases.settings.labels else None
        parser["object_diameter"] = min(filter(None, (diameter, inherited)), default=None)


def validate_integer_options(parser: ConfigParser) -> None:
    for name, minimum in {"epochs": 1, "batch_size": 1, "val_interval": 1, "seed": 0}.items():
        number = parser.get_parsed_content(name)
        if type(number) is not int or number < minimum:
            raise InputError(f"{name} must be a whole number from {minimum} up, not {number!r}")


def extract_input_transforms(parser: ConfigParser) -> None:
    """Move fixed intensity transforms of the samples to `input_transforms`, which prediction applies as well."""
    steps, moved, sampled = [], [], False
    for step in parser["train#preprocessing#transforms"]:
        name = str(step.get("_target_")).rpartition(".")[2] if isinstance(step, dict) else ""
        kind = getattr(monai.transforms, name, type(None))
        if sampled and is_intensity_transform(kind) and not issubclass(kind, RandomizableTrait):
            moved.append(
                {
                    key: value if key[0] == "_" else resolve_static_value(value, parser.get())
                    for key, value in step.items()
                }
            )
            logger.info("%s is recorded with the weights, and applies to the network's input in every use.", name)
        else:
            steps.append(step)
        sampled |= name == "ToSamplesd"
    parser["train#preprocessing#transforms"] = steps
    parser["input_transforms"] = escape_config_value(
        moved or resolve_static_value(parser["input_transforms"], parser.get())
    )
