"""What every bundle owes MONAI."""

import inspect
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

import monai.bundle
import pytest
import torch
from monai.bundle import ConfigWorkflow

from edgeseg import engine
from edgeseg.bundle.config import escape_config_value, read_bundle_settings, read_config, resolve_static_value

BUNDLES = sorted(path.parent for path in (Path(__file__).parents[1] / "bundles").glob("*/configs"))
every_bundle = pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)


@every_bundle
def test_required_files_and_properties(bundle):
    for name in ("LICENSE", "docs/README.md", "docs/data_license.txt", "configs/logging.conf"):
        assert (bundle / name).stat().st_size > 100
    for name, kind in (("train.json", "train"), ("inference.json", "infer")):
        workflow = ConfigWorkflow(str(bundle / "configs" / name), workflow_type=kind, logging_file=False)
        workflow.initialize()
        assert workflow.check_properties() == []
    assert not (bundle / "eval").exists()


@every_bundle
def test_metadata_follows_the_zoo_schema(bundle, shared_directory):
    schema = shared_directory / "reference" / "meta_schema_20240725.json"
    monai.bundle.verify_metadata(meta_file=str(bundle / "configs" / "metadata.json"), filepath=str(schema))
    metadata = read_config(bundle, "metadata.json")
    assert metadata["version"] in metadata["changelog"]


@every_bundle
def test_configs_and_metadata_describe_one_network(bundle):
    settings = read_bundle_settings(bundle)
    for name in ("train.json", "evaluate.json", "inference.json"):
        workflow = ConfigWorkflow(str(bundle / "configs" / name), logging_file=False, **{"settings#weights": None})
        # Only training has component_rules: prediction takes them from the weights.
        assert asdict(workflow.parser.get_parsed_content("settings")) | {"component_rules": {}} == asdict(settings)
        assert workflow.parser["network_def"] == read_config(bundle, "inference.json")["network_def"]
    settings = read_bundle_settings(bundle, bundle / "models" / "model.pt")
    data_format = read_config(bundle, "metadata.json")["network_data_format"]
    assert data_format["inputs"]["image"]["num_channels"] == settings.in_channels
    pred = data_format["outputs"]["pred"]
    assert pred["channel_def"] == {"0": "background"} | {str(id): name for name, id in settings.labels.items()}
    assert (pred["num_channels"], pred["spatial_shape"]) == (settings.out_channels, [settings.image_size] * 2)


@every_bundle
@pytest.mark.parametrize("overlay", [None, "paper"])
def test_each_recipe_trains(bundle, overlay, run_cli, ct_dataset, image_dataset, tmp_path):
    options = ["--image-size", 64, "--epochs", 2, "--batch-size", 16, "--set", "validate#handlers#0#batches=1"]
    options += ["--variant", "s0", "--pretrained", "false"] if "evit" in bundle.name else []
    options += ["--config", overlay] if overlay else []
    run_cli(
        "train",
        bundle,
        "--data",
        ct_dataset if "synapse" in bundle.name else image_dataset,
        "--output",
        tmp_path,
        *options,
    )
    state = torch.load(tmp_path / "eval" / "checkpoint.pt")["optimizer"]["state"]
    assert state[0]["exp_avg"].abs().sum() > 0
    assert read_bundle_settings(tmp_path, tmp_path / "models" / "model.pt").image_size == 64


def test_monai_load_builds_the_network_that_the_weights_were_trained_as(ct_run, copy_bundle_to_tmp, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    bundle = copy_bundle_to_tmp("evitunet_synapse")
    (bundle / "models").mkdir(exist_ok=True)
    (bundle / "models" / "model.json").unlink(missing_ok=True)
    (bundle / "models" / "model.pt").write_bytes((ct_run / "models" / "model.pt").read_bytes())
    network = monai.bundle.load(bundle.name, bundle_dir=bundle.parent, device="cpu")
    assert (network.variant, network.image_size) == ("s0", 64)
    torch.testing.assert_close(network.state_dict(), torch.load(ct_run / "models" / "model.pt"))
    assert {path.name for path in bundle.iterdir()} == {"LICENSE", "configs", "docs", "models"}


def test_monai_load_without_data_gets_the_full_network():
    workflow = monai.bundle.create_workflow(config_file=str(BUNDLES[0] / "configs" / "train.json"))
    assert (workflow.network_def.variant, workflow.network_def.image_size) == ("l", 224)


@pytest.mark.parametrize("text", ["$1+1", "@seed", "%x", "a#b", "a::b:::c", "é'\"\\@", {"$a#": 1, "_target_": 2}, "x"])
def test_quoted_text_survives_both_parsers(text):
    config = json.loads(json.dumps({"value": escape_config_value(text)}))
    assert resolve_static_value(config["value"], config) == text
    assert monai.bundle.ConfigParser(config).get_parsed_content("value") == text


SHARED_IDS = ("device", "imports", "workflow", "bundle_root", "import_code", "initialize", "run", "finalize")
SHARED_BLOCKS = {
    "train.json": (
        *SHARED_IDS,
        *("num_workers", "ckpt_dir", "output_dir", "network", "cases", "steps", "train#dataloader", "train#inferer"),
        *(f"train#handlers#{index}" for index in range(6)),
        *("validate#dataset", "validate#inferer", "validate#key_metric", "validate#handlers", "validate#evaluator"),
    ),
    "inference.json": (*SHARED_IDS, "weights", "overwrite", "dataset", "postprocessing", "handlers", "evaluator"),
    "evaluate.json": (*SHARED_IDS, "weights", "overwrite", "cases", "scored", "preprocessing", "handlers", "evaluator"),
}


@pytest.mark.parametrize("name", SHARED_BLOCKS)
def test_shared_blocks_are_equal_in_every_bundle(name):
    first, *others = (monai.bundle.ConfigParser(read_config(bundle, name)) for bundle in BUNDLES)
    for id in SHARED_BLOCKS[name]:
        assert [other[id] for other in others] == [first[id]] * len(others), id


@every_bundle
def test_no_overlay_addresses_a_list_by_index(bundle):
    ids = [id for path in (bundle / "configs").glob("*.json") for id in read_config(bundle, path.name)]
    assert [id for id in ids if re.search(r"#\d", id)] == []


@pytest.mark.parametrize("name", [name for names in engine.TARGETS.values() for name in names])
def test_every_config_target_documents_its_arguments(name):
    target = getattr(engine, name)
    parameters = inspect.signature(target).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    assert target.__doc__
    assert [name for name in names if not re.search(rf"^ +(\w+, )*{name}(, \w+)*:", target.__doc__, re.MULTILINE)] == []
