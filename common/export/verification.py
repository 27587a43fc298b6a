"""`edgeseg verify`: the model zoo's checks, and the TorchScript and `torch.export` round trips."""

import logging
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jsonschema
import torch
from monai.bundle import ConfigParser, ConfigWorkflow, ckpt_export, verify_net_in_out

from ..bundle.config import find_existing_weights, read_bundle_settings, read_config
from ..bundle.network import register_bundle_scripts
from ..bundle.paths import find_bundle
from ..bundle.weights import load_weights
from ..errors import InputError, find_root_cause
from . import metadata_schema

REQUIRED_FILES = (
    *("LICENSE", "docs/README.md", "docs/data_license.txt"),
    *("configs/metadata.json", "configs/inference.json", "configs/train.json", "configs/logging.conf"),
)
RUN_MODEL_SCRIPT = """
import torch
with torch.no_grad():
    torch.save({load_expression}(torch.load("input.pt")), "output.pt")
"""
TOLERANCE = 1e-3  # of the largest logit: exported code sums in a different order than our kernels


def verify_bundle(bundle: str) -> None:
    """Check a bundle given by name, directory or packed zip, and print each result. This runs the bundle's code."""
    with tempfile.TemporaryDirectory() as scratch, suppress_library_output():
        directory = extract_archive(Path(bundle), Path(scratch)) if Path(bundle).is_file() else find_bundle(bundle)
        register_bundle_scripts(directory)
        weights = find_existing_weights(directory)
        with report_check("required files"):
            if missing := [name for name in REQUIRED_FILES if not (directory / name).is_file()]:
                raise InputError(f"{directory.name} has no {', '.join(missing)}")
        with report_check(f"metadata, by the rules of {metadata_schema.NAME}"):
            check_metadata(read_config(directory, "metadata.json"))
        with report_check("workflow properties"):
            check_properties(directory)
        with report_check("network input and output"):
            verify_net_in_out("network_def", device="cpu", **get_config_arguments(directory))
        parser = ConfigParser(read_config(directory, "inference.json") | {"bundle_root": str(directory)})
        torch.manual_seed(0)
        network = parser.get_parsed_content("network_def").eval()
        if weights is None:
            print("not checked: models/model.pt, which a zoo requires. The export checks use random weights.")
        else:
            with report_check("weights"):
                load_weights(network, weights, read_bundle_settings(directory, weights))
        with report_check("TorchScript export, run with torch alone"):
            check_torchscript(directory, network, Path(scratch))
        with report_check("torch.export, run with torch alone"):
            check_torch_export(directory, network, Path(scratch))


@contextmanager
def report_check(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"failed: {name}", flush=True)
        raise InputError(f"{name}: {' '.join(str(find_root_cause(error)).split())}") from error
    print(f"passed: {name}", flush=True)


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """MONAI's checks print their arguments, and TorchScript its deprecation, between our lines."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def extract_archive(archive: Path, scratch: Path) -> Path:
    try:
        with zipfile.ZipFile(archive) as zip_file:
            zip_file.extractall(scratch)
    except zipfile.BadZipFile as error:
        raise InputError(f"{archive} is not a complete zip file ({error}): pack or download it again") from error
    entries = list(scratch.iterdir())
    if len(entries) != 1 or not entries[0].is_dir():
        raise InputError(
            f"{archive} must contain one directory, named after the bundle, found "
            f"{sorted(path.name for path in entries)}: create it with `edgeseg pack`"
        )
    return entries[0]


def get_config_arguments(bundle: Path) -> dict[str, Any]:
    return {
        "config_file": str(bundle / "configs" / "inference.json"),
        "meta_file": str(bundle / "configs" / "metadata.json"),
        "bundle_root": str(bundle),
    }


def check_metadata(metadata: dict[str, Any]) -> None:
    for error in jsonschema.Draft7Validator(metadata_schema.SCHEMA).iter_errors(metadata):
        raise InputError(f"{'#'.join(map(str, error.path)) or 'metadata.json'}: {error.message}")
    if not metadata["schema"].endswith(f"/{metadata_schema.NAME}"):
        raise InputError(
            f"schema: expected {metadata_schema.NAME}, found {metadata['schema']}. "
            "For another schema, use `monai.bundle verify_metadata`"
        )
    if metadata["version"] not in metadata.get("changelog", {}):
        raise InputError(f"version {metadata['version']} is not in the changelog")


def check_properties(bundle: Path) -> None:
    expected_ids = {"train": ("val_interval", "output_dir", "validate#evaluator"), "infer": ()}
    for name, workflow_type in (("train.json", "train"), ("inference.json", "infer")):
        workflow = ConfigWorkflow(str(bundle / "configs" / name), workflow_type=workflow_type, logging_file=False)
        workflow.initialize()
        if invalid_ids := [
            *(workflow.check_properties() or []),
            *(id for id in expected_ids[workflow_type] if id not in workflow.parser),
        ]:
            raise InputError(f"{name} has missing or misplaced properties: {', '.join(invalid_ids)}")


def generate_network_input(bundle: Path) -> torch.Tensor:
    image = read_config(bundle, "metadata.json")["network_data_format"]["inputs"]["image"]
    return torch.rand(1, image["num_channels"], *image["spatial_shape"])


def check_torchscript(bundle: Path, network: torch.nn.Module, scratch: Path) -> None:
    torch.save(network.state_dict(), scratch / "model.pt")
    ckpt_export("network_def", str(scratch / "model.ts"), str(scratch / "model.pt"), **get_config_arguments(bundle))
    check_exported_logits('torch.jit.load("model.ts").eval()', network, generate_network_input(bundle), scratch)


def check_torch_export(bundle: Path, network: torch.nn.Module, scratch: Path) -> None:
    with torch.no_grad():
        program = torch.export.export(network, (generate_network_input(bundle),))
    torch.export.save(program, scratch / "model.pt2")
    # A second input detects values that the trace has turned into constants.
    check_exported_logits('torch.export.load("model.pt2").module()', network, generate_network_input(bundle), scratch)


def check_exported_logits(load_expression: str, network: torch.nn.Module, inputs: torch.Tensor, scratch: Path) -> None:
    """Compare `network` with the model that `load_expression` returns in a process that imports only torch."""
    torch.save(inputs, scratch / "input.pt")
    command = [sys.executable, "-c", RUN_MODEL_SCRIPT.format(load_expression=load_expression)]
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"the exported model does not run without the bundle's code: {result.stderr[-500:]}")
    with torch.no_grad():
        expected = network(inputs)
    error, limit = (torch.load(scratch / "output.pt") - expected).abs().max(), TOLERANCE * expected.abs().max()
    if not error <= limit:
        raise InputError(f"the exported logits differ from the network's by {error:.3g}, expected at most {limit:.3g}")
