"""Packed bundles, used as a zoo's visitors use them."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from edgeseg import InputError, Segmenter
from edgeseg.bundle.config import read_bundle_settings, read_config
from edgeseg.bundle.copying import compute_package_name
from edgeseg.evaluation.cases import Cases
from edgeseg.export.archive import create_bundle_archive
from edgeseg.utils.package import BUNDLES_DIRECTORY, PACKAGE_DIRECTORY

STORED = Path(__file__).parents[1] / "formats/format_1"


def read_archive(archive):
    with zipfile.ZipFile(archive) as packed:
        return {name: packed.read(name) for name in packed.namelist()}


def pack_and_extract(bundle, weights, directory):
    [release] = create_bundle_archive(bundle, weights, directory)
    shutil.unpack_archive(directory / f"{release}.zip", directory)
    return directory / bundle.name


def assert_same_tensors(found, expected):
    torch.testing.assert_close(torch.load(found), torch.load(expected), rtol=0, atol=0)


def test_a_run_packs_to_the_same_bytes_without_unrelated_files(
    skin_run, image_dataset, copy_bundle_to_tmp, run_cli, tmp_path, capsys
):
    run_cli("pack", skin_run, "--output", tmp_path / "first")
    release = f"run_v{read_config(skin_run, 'metadata.json')['version']}"
    archive = tmp_path / "first" / f"{release}.zip"
    checksum = hashlib.sha1(archive.read_bytes()).hexdigest()
    assert json.loads(capsys.readouterr().out) == {release: {"checksum": checksum, "source": archive.as_uri()}}

    used = copy_bundle_to_tmp(skin_run)
    unrelated_files = (
        "scan.nii.gz docs/.DS_Store docs/a.log scripts/__pycache__/a.pyc models/old.pt configs/monailabel_train.json"
    )
    for name in unrelated_files.split():
        (used / name).parent.mkdir(parents=True, exist_ok=True)
        (used / name).write_text("{}")
    os.utime(used / "LICENSE", (1e9, 1e9))
    assert create_bundle_archive(used, None, tmp_path / "second")[release]["checksum"] == checksum

    files = read_archive(archive)
    assert {name.split("/")[1] for name in files} == {"LICENSE", "configs", "docs", "models", compute_package_name()}
    assert_same_tensors(io.BytesIO(files["run/models/model.pt"]), skin_run / "models/model.pt")
    for path in (image_dataset.parent, PACKAGE_DIRECTORY.parent):
        assert not any(json.dumps(str(path))[1:-1].encode() in content for content in files.values())


def test_configs_describe_the_weights_that_are_packed(ct_run, tmp_path):
    bundle = pack_and_extract(BUNDLES_DIRECTORY / "evitunet_synapse", ct_run / "models/model.pt", tmp_path)
    train = read_config(bundle, "train.json")
    assert (train["variant"], train["image_size"], train["window"]) == ("s0", 64, [-200, 300])
    assert read_config(bundle, "metadata.json")["network_data_format"]["inputs"]["image"]["spatial_shape"] == [64, 64]


def test_what_would_not_work_elsewhere_is_not_packed(skin_run, copy_bundle_to_tmp, run_cli_expecting_error, tmp_path):
    output, weights = ["--output", tmp_path / "out"], skin_run / "models/model.pt"
    assert "are for MambaULite" in run_cli_expecting_error("pack", "evitunet_glas", "--weights", weights, *output)
    assert "no weights file" in run_cli_expecting_error("pack", skin_run, "--weights", tmp_path / "absent.pt", *output)
    run = copy_bundle_to_tmp(skin_run, output_dir="C:\\Users\\me")
    assert "output_dir in inference.json is a path" in run_cli_expecting_error("pack", run, *output)
    torch.save(dict(list(torch.load(weights).items())[1:]), run / "models/model.pt")
    assert "do not fit" in run_cli_expecting_error("pack", run, *output)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_unpacked_bundle_infers_and_trains_without_edgeseg(ct_run, ct_dataset, without_edgeseg, tmp_path):
    def run_monai_config(config, *options):
        without_edgeseg.run("python", "-m", "monai.bundle", "run", "--config_file", config, *options)

    bundle, cwd = pack_and_extract(ct_run, None, tmp_path), without_edgeseg.cwd
    [volume_path] = (ct_dataset / "test/images").iterdir()
    run_monai_config(bundle / "configs/train.json", "--dataset_dir", ct_dataset, "--epochs", 1, "--run_dir", "again")
    run_monai_config(bundle / "configs/inference.json", "--dataset_dir", volume_path.parent)
    [mask] = (cwd / "eval").glob("*_seg.*")
    assert np.array_equal(nib.load(mask).dataobj, Segmenter(ct_run)(volume_path))

    shutil.rmtree(bundle)  # its run has the code too
    run_monai_config(cwd / "again/configs/inference.json", "--dataset_dir", volume_path.parent)
    assert np.array_equal(nib.load(mask).dataobj, Segmenter(cwd / "again")(volume_path))


LOAD_BOTH = """
import sys, monai.bundle, torch
x = torch.linspace(0, 1, 3 * 48 * 48).view(1, 3, 48, 48)
for name, url in zip(("old", "new"), sys.argv[1:]):
    monai.bundle.download(name=name, url=url, bundle_dir="zoo", progress=False)
networks = [monai.bundle.load(name, bundle_dir="zoo", device="cpu").eval() for name in ("old", "new")]
with torch.no_grad():
    torch.save([network(x) for network in networks] + [networks[0].state_dict()], "results.pt")
"""
ANOTHER_VERSION = """
_forward = MambaULite.forward
MambaULite.forward = lambda self, x: _forward(self, x) + 1
"""


@pytest.mark.slow
def test_two_versions_of_the_code_load_in_one_process(skin_run, without_edgeseg, run_python, tmp_path):
    old = create_bundle_archive(shutil.copytree(skin_run, tmp_path / "old"), None, tmp_path)
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "common", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "common/networks/mambaulite.py").open("a") as file:
        file.write(ANOTHER_VERSION)
    run_python("-m", "common", "pack", shutil.copytree(skin_run, tmp_path / "new"), "--output", tmp_path, cwd=tmp_path)
    without_edgeseg.run("python", "-c", LOAD_BOTH, old["old_v0.2.0"]["source"], (tmp_path / "new_v0.2.0.zip").as_uri())
    first, second, state = torch.load(without_edgeseg.cwd / "results.pt")
    torch.testing.assert_close(state, torch.load(skin_run / "models/model.pt"))
    torch.testing.assert_close(second, first + 1)


class MockHub(BaseHTTPRequestHandler):
    """The Hugging Face hub, with files inline. `server.private` is None while there is no repository."""

    def send_json(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self.send_json({"id": "you/my_liver", "private": self.server.private})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repo = f"http://127.0.0.1:{self.server.server_port}/you/my_liver"
        response, status = {"url": repo, "commitUrl": f"{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}, 200
        if self.path.endswith("/repos/create") and self.server.private is not None:
            status = 409
        elif self.path.endswith("/repos/create"):
            request = json.loads(body)
            self.server.private = request.get("private") or request.get("visibility") == "private"
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            response = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.send_json(response, status)


@pytest.mark.slow
@pytest.mark.parametrize("private", [None, False], ids=["new", "public"])
def test_the_documented_upload_goes_only_to_a_private_repository(private, run_python, tmp_path):
    pack_and_extract(shutil.copytree(STORED / "skin_run", tmp_path / "my_liver"), None, tmp_path / "upload")
    page = (PACKAGE_DIRECTORY.parent / "docs/publishing.md").read_text()
    [code] = re.findall(r'python -c "(.*?push_to_hf_hub.*?)"', page, re.DOTALL)
    with HTTPServer(("127.0.0.1", 0), MockHub) as hub:
        hub.files, hub.private = {}, private
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "mock", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = run_python("-c", code, cwd=tmp_path, check=False, env=env | {"HF_HOME": str(tmp_path / "home")})
        hub.shutdown()
    if private is False:
        assert (result.returncode, hub.files) == (1, {})
        assert "is public, so nothing was uploaded" in result.stdout
        return
    assert (result.returncode, hub.private) == (0, True), result.stdout
    assert b"license: apache-2.0" in hub.files.pop("README.md")
    expected = read_archive(tmp_path / "upload/my_liver_v0.1.0.zip")
    assert {f"my_liver/{name}": content for name, content in hub.files.items()} == expected


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """A format 1 run, whose `dataset_dir` is relative to the current directory."""
    for name in ("skin_run", "images"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    update_config(tmp_path / "skin_run", "train.json", {"dataset_dir": "images"})
    return tmp_path / "skin_run"


def update_config(bundle, name, changes):
    (bundle / "configs" / name).write_text(json.dumps(read_config(bundle, name) | changes))


def assert_absent(bundle, texts):
    for path in filter(Path.is_file, bundle.rglob("*")):
        assert not [text for text in texts if text.encode() in path.read_bytes()], path


@pytest.mark.parametrize("metadata_file", ["kept", "cleaned", "deleted"])
def test_case_names_are_not_packed_and_the_split_still_applies(metadata_file, stored_run, tmp_path):
    metadata_path = stored_run / "models/model.json"
    metadata = json.loads(metadata_path.read_bytes())
    if metadata_file == "cleaned":
        metadata_path.write_text(json.dumps(metadata | {"split": {}, "digests": ""}))
    elif metadata_file == "deleted":
        metadata_path.unlink()
    bundle = pack_and_extract(stored_run, None, tmp_path / "packed")
    names = [name for names in metadata["split"].values() for name in names]
    assert_absent(bundle, names + metadata["digests"].split())
    for path in Path("images").glob("*/*/*.png"):  # renamed, and without their split directories
        Path("flat", path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(Path("flat", path.parent.name, f"new_{path.name}"))
    splits = Cases("flat", read_bundle_settings(bundle), str(bundle / "models/model.pt")).splits
    assert {split: sorted(case["name"][4:] for case in splits[split]) for split in metadata["split"]} == metadata[
        "split"
    ]


def test_float16_weights_keep_their_dtype_and_a_missing_dataset_is_reported(stored_run, tmp_path, caplog):
    shutil.rmtree("images")
    state = torch.load(stored_run / "models/model.pt")
    state.update({name: value.half() for name, value in state.items() if value.is_floating_point()})
    torch.save(state, stored_run / "models/model.pt")
    bundle = pack_and_extract(stored_run, None, tmp_path / "packed")
    assert_same_tensors(bundle / "models/model.pt", stored_run / "models/model.pt")
    assert_absent(bundle, ["phantom_0"])
    assert "hold no split" in caplog.text


def test_case_lists_in_configs_are_not_packed(stored_run, tmp_path):
    cases = [{"image": "data/jane_doe.png", "label": "/data/labels/jane_doe.png"}]
    original = read_config(stored_run, "train.json")
    train = read_config(stored_run, "train.json") | {"extra_files": ["data/jane_doe.png"]}
    train["train"]["dataset"]["data"], train["validate"]["dataset"]["data"] = cases, [f"${cases[0]!r}"]
    update_config(stored_run, "train.json", train)
    update_config(stored_run, "evaluate.json", {"dataset_dir": "jane_doe", "predictions": "jane_doe/masks"})
    (stored_run / "configs/overlay.json").write_text(json.dumps({"train#dataset#data": f"${cases!r}"}))
    bundle = pack_and_extract(stored_run, None, tmp_path / "packed")
    assert_absent(bundle, ["jane_doe"])
    for section in ("train", "validate"):
        assert read_config(bundle, "train.json")[section]["dataset"]["data"] == original[section]["dataset"]["data"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("docs/README.md", "It fails on PHANTOM_003.png", "holds the case name 'phantom_003'"),
        ("docs/phantom_010_overlay.svg", "", "holds the case name 'phantom_010'"),
        ("configs/split.yaml", "test: [phantom_010]", "holds the case name 'phantom_010'"),
        ("configs/lists/a.json", '[{"image": "jane_doe.png"}]', "holds a list of cases"),
        ("configs/a.json", """{"files": "$glob.glob('/data/jane_doe/*')"}""", "is a path on this machine"),
    ],
)
def test_case_names_in_users_files_are_refused(name, text, message, stored_run, tmp_path):
    (stored_run / name).parent.mkdir(exist_ok=True)
    (stored_run / name).write_text(text)
    with pytest.raises(InputError, match=message):
        create_bundle_archive(stored_run, None, tmp_path / "packed")


def test_case_names_that_identify_nobody_refuse_nothing(stored_run, tmp_path):
    metadata_path = stored_run / "models/model.json"
    split = {"train": ["1", "001", "32", "255", "image", "lesion", "left", "0.1", "model", "p1", "Data"]}
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_bytes()) | {"split": split}))
    assert create_bundle_archive(stored_run, None, tmp_path / "packed")
