import copy
import json
import zipfile

import jsonschema
import pytest
import torch

from edgeseg.bundle.config import read_config
from edgeseg.export import metadata_schema
from edgeseg.export.archive import create_bundle_archive
from edgeseg.utils.package import BUNDLES_DIRECTORY


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.parent.name for path in BUNDLES_DIRECTORY.glob("*/configs")))
def test_every_bundle_passes(name, run_cli, capsys):
    run_cli("verify", name)
    printed = capsys.readouterr().out
    assert "passed: TorchScript" in printed and "passed: torch.export" in printed
    assert (
        "passed: weights" if (BUNDLES_DIRECTORY / name / "models/model.pt").exists() else "not checked: models"
    ) in printed


@pytest.mark.slow
def test_a_packed_run_passes(tiled_run, run_python, tmp_path):
    create_bundle_archive(tiled_run, None, tmp_path)
    printed = run_python("-m", "edgeseg", "verify", "run_v0.2.0.zip", cwd=tmp_path).stdout
    assert [line.split(":")[0] for line in printed.splitlines()] == ["passed"] * 7


def edit_config(bundle, name, change):
    config = read_config(bundle, name)
    change(config)
    (bundle / "configs" / name).write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("metadata.json", lambda config: config.pop("authors"), "'authors' is a required property"),
        ("metadata.json", lambda config: config.update(version="2.0.0"), "not in the changelog"),
        ("metadata.json", lambda config: config.update(schema="other.json"), "another schema"),
        ("inference.json", lambda config: config.pop("dataset_dir"), "workflow properties"),
        (
            "metadata.json",
            lambda config: config["network_data_format"]["outputs"]["pred"].update(num_channels=2),
            "output channel number",
        ),
    ],
)
def test_a_wrong_config_fails(name, change, cause, skin_run, copy_bundle_to_tmp, run_cli_expecting_error):
    bundle = copy_bundle_to_tmp(skin_run)
    edit_config(bundle, name, change)
    assert cause in run_cli_expecting_error("verify", bundle)


def test_wrong_files_fail(skin_run, copy_bundle_to_tmp, run_cli_expecting_error, tmp_path):
    bundle = copy_bundle_to_tmp(skin_run)
    torch.save({"other": torch.zeros(1)}, bundle / "models/model.pt")
    assert "do not fit" in run_cli_expecting_error("verify", bundle)
    (bundle / "LICENSE").unlink()
    assert "has no LICENSE" in run_cli_expecting_error("verify", bundle)
    with zipfile.ZipFile(tmp_path / "flat.zip", "w") as archive:
        archive.writestr("LICENSE", "")
    assert "one directory" in run_cli_expecting_error("verify", tmp_path / "flat.zip")
    assert "not a complete zip" in run_cli_expecting_error("verify", bundle / "configs/train.json")


INCONSISTENT_NETWORK = """
import torch

class Network(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 1)

    def forward(self, x):
        y = self._conv_forward(x, self.weight, self.bias)
        if torch.jit.is_scripting():
            return y + {script_offset}
        else:
            return y + ({export_offset} if torch.compiler.is_exporting() else 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("check", "script_offset", "export_offset"), [("TorchScript", 1, 0), ("torch.export", 0, 1)])
def test_an_export_with_different_logits_fails(
    check, script_offset, export_offset, copy_bundle_to_tmp, run_cli_expecting_error
):
    module = f"inconsistent_{script_offset}"
    bundle = copy_bundle_to_tmp("mambaulite_ph2", network_def={"_target_": f"scripts.{module}.Network"})
    (bundle / "scripts").mkdir()
    source = INCONSISTENT_NETWORK.format(script_offset=script_offset, export_offset=export_offset)
    (bundle / f"scripts/{module}.py").write_text(source)
    error = run_cli_expecting_error("verify", bundle)
    assert check in error and "logits differ" in error


def generate_mutations(value):
    """`value` with each of its parts in turn left out, or replaced by a value of each type."""
    yield from (None, True, 1, 1.5, "text", [], ["text"], {})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        changed = copy.copy(value)
        del changed[key]
        yield changed
        for part in generate_mutations(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


def test_the_schema_agrees_with_the_official_schema(shared_directory):
    official = json.loads((shared_directory / "reference" / metadata_schema.NAME).read_text())
    validator, official_validator = (
        jsonschema.Draft7Validator(metadata_schema.SCHEMA),
        jsonschema.Draft201909Validator(official),
    )
    metadata = read_config(BUNDLES_DIRECTORY / "evitunet_synapse", "metadata.json")
    metadata["other_data_format"] = {"inputs": {}, "outputs": {}, "post_processed_outputs": {"pred": 1}}
    metadata = {
        key: {} if rule.get("type") == "object" else "" for key, rule in official["properties"].items()
    } | metadata
    assert official_validator.is_valid(metadata)
    assert [
        case for case in generate_mutations(metadata) if validator.is_valid(case) != official_validator.is_valid(case)
    ] == []
