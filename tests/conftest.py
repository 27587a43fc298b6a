import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgeseg.cli.main import main
from edgeseg.data.phantoms import write_phantoms

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
ORGANS = "aorta gallbladder left_kidney right_kidney liver pancreas spleen stomach".split()  # noqa: SIM905


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real data and reference outputs, which is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data and reference outputs in ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESEG_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def run_cli():
    """Runs the command in this process, and requires it to succeed."""

    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 0

    return run


@pytest.fixture
def run_cli_expecting_error(capsys):
    """Runs the command, requires it to fail, and returns the last line that it printed."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        assert status != 0
        return capsys.readouterr().err.strip().splitlines()[-1]

    return run


@pytest.fixture(scope="session")
def run_python():
    """Runs Python in a process of its own."""

    def run(*arguments, cwd=ROOT, check=True, env=None):
        command = [sys.executable, *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        result = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), **output)
        assert not check or result.returncode == 0, result.stdout
        return result

    return run


@pytest.fixture
def copy_bundle_to_tmp(tmp_path):
    """Copies a bundle to where a test may write into it, optionally changing its inference.json."""

    def copy(source, **changes):
        source = ROOT / "bundles" / source
        bundle = Path(shutil.copytree(source, tmp_path / "bundles" / source.name))
        path = bundle / "configs" / "inference.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return bundle

    return copy


@pytest.fixture(scope="session")
def ct_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    write_phantoms(directory, "ct", {name: id for id, name in enumerate(ORGANS, 1)}, cases=4)
    return directory


@pytest.fixture(scope="session")
def image_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_phantoms(directory, "picture", {"lesion": 1}, cases=24)
    return directory


def trained(run_cli, tmp_path_factory, bundle, data, options):
    run = tmp_path_factory.mktemp(bundle) / "run"
    run_cli("train", bundle, "--data", data, "--output", run, "--set", "val_interval=100", *options.split())
    return run


@pytest.fixture(scope="session")
def ct_run(run_cli, tmp_path_factory, ct_dataset):
    options = "--variant s0 --pretrained false --image-size 64 --batch-size 4 --epochs 15 --window -200,300"
    return trained(run_cli, tmp_path_factory, "evitunet_synapse", ct_dataset, options)


@pytest.fixture(scope="session")
def skin_run(run_cli, tmp_path_factory, image_dataset):
    return trained(run_cli, tmp_path_factory, "mambaulite_isic2018", image_dataset, "--image-size 48 --epochs 20")


@pytest.fixture(scope="session")
def tiled_run(run_cli, tmp_path_factory, image_dataset):
    options = "--variant s0 --pretrained false --image-size 64 --epochs 8"
    return trained(run_cli, tmp_path_factory, "evitunet_monuseg", image_dataset, options)


@pytest.fixture(params=["ct", "skin", "tiled"])
def run_and_data(request):
    data = "ct_dataset" if request.param == "ct" else "image_dataset"
    return request.getfixturevalue(f"{request.param}_run"), request.getfixturevalue(data)


@pytest.fixture(scope="session")
def teacher_run(run_cli, tmp_path_factory, image_dataset):
    """A small transformer, from random weights, in the place of the hub's."""
    options = "--config dinov2 --pretrained false --image-size 64 --batch-size 4 --set encoder_learning_rate=0.001"
    options += " --epochs 20 --set network_def#model=test_vit --set network_def#size=96"
    return trained(run_cli, tmp_path_factory, "mambaulite_ph2", image_dataset, options)
