"""The real MONAI Label, in the environment that `make .venv-label/installed` builds, driven over HTTP."""

import email
import http.client
import io
import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

from edgeseg import InputError, Segmenter
from edgeseg.bundle.config import read_config
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.weights import save_weights
from edgeseg.export.archive import create_bundle_archive
from edgeseg.monai_label.app_directory import prepare_app
from edgeseg.monai_label.authentication import resolve_token
from edgeseg.utils.package import BUNDLES_DIRECTORY

STORED = Path(__file__).parents[1] / "formats/format_1"
ENVIRONMENT = Path(__file__).parents[2] / ".venv-label"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
needs_label = pytest.mark.skipif(not PYTHON.exists(), reason="needs MONAI Label: make .venv-label/installed")

# Every Python of the server imports this. It logs each address, and allows only loopback.
WATCH_SOCKETS = """
import os, sys

def watch(event, arguments):
    address = arguments[1] if event in ("socket.connect", "socket.bind", "socket.sendto") else arguments
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo") and type(address) is tuple:
        with open(os.path.join(os.path.dirname(__file__), "hosts.txt"), "a") as file:
            print(address[0], file=file)
        if address[0] not in ("127.0.0.1", "::1"):
            raise OSError("only loopback is allowed")

sys.addaudithook(watch)
"""


class Client:
    def __init__(self, port):
        self.port, self.prefix = port, ""

    def send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request(method, self.prefix + path, body, headers or {})
        response = connection.getresponse()
        response.content = response.read()
        connection.close()
        return response

    def request_json(self, method, path, params=None):
        response = self.send(method, path, params and json.dumps(params), {"Content-Type": "application/json"})
        assert response.status == 200, response.content
        return json.loads(response.content)

    def send_form(self, method, path, params, label=None):
        parts = {'name="params"': json.dumps(params).encode()}
        if label:
            parts[f'name="label"; filename="{label.name}"'] = label.read_bytes()
        body = b"".join(
            f"--edge-seg\r\nContent-Disposition: form-data; {field}\r\n\r\n".encode() + content + b"\r\n"
            for field, content in parts.items()
        )
        headers = {"Content-Type": "multipart/form-data; boundary=edge-seg"}
        return self.send(method, path, body + b"--edge-seg--\r\n", headers)

    def infer(self, model, study, **params):
        return self.send_form("POST", f"/infer/{model}?image={study}", params)

    def fetch_mask(self, model, study, directory, **params):
        response = self.infer(model, study, **params)
        assert response.status == 200, response.content
        header = f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode()
        _, part = email.message_from_bytes(header + response.content).get_payload()
        path = directory / part.get_filename()
        path.write_bytes(part.get_payload(decode=True))
        return path

    def submit(self, study, label, **params):
        assert self.send_form("PUT", f"/datastore/label?image={study}", params, label).status == 200


@contextmanager
def run_server(directory, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        client = Client(free_socket.getsockname()[1])
    (directory / "watch").mkdir(exist_ok=True)
    (directory / "watch/sitecustomize.py").write_text(WATCH_SOCKETS)
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    env |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(directory / "watch"), env.get("PYTHONPATH")])),
        "MONAI_LABEL_SESSION_PATH": str(directory / "sessions"),
    }
    command = [PYTHON, *map(str, arguments), "--studies", "studies", "--app", "app", "--port", str(client.port)]
    with (directory / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
    try:
        for _ in range(3000):
            assert process.poll() is None
            with suppress(ConnectionError):
                client.send("GET", "/info/")
                break
            time.sleep(0.2)
        if url := re.search(r"server URL: http://127\.0\.0\.1:\d+(\S*)", (directory / "server.log").read_text()):
            client.prefix = url[1]
        client.process_id = process.pid
        yield client
    finally:
        process.terminate()
        process.wait()
        print((directory / "server.log").read_text(errors="replace")[-8000:])
    assert set((directory / "watch/hosts.txt").read_text().split()) <= {"127.0.0.1", "::1"}


@pytest.fixture
def studies(ct_dataset, image_dataset, tmp_path):
    directory = tmp_path / "studies"
    directory.mkdir()
    volume = nib.load(next((ct_dataset / "test/images").iterdir()))
    nib.save(volume, directory / "scan.nii.gz")
    nib.save(volume.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), directory / "reoriented.nii.gz")
    Image.open(next((image_dataset / "test/images").iterdir())).resize((150, 90)).save(directory / "photo.jpg")
    return directory


def read_pixels(path):
    return np.asarray(Image.open(path))


def check_masks(client, ct, skin, studies, run_cli):
    """Label lists the models, and its masks are those of `edgeseg predict`."""
    models, output_directory = client.request_json("GET", "/info/")["models"], studies.parent / "masks"
    assert models[ct.name]["labels"] == Segmenter(ct).labels
    assert models[skin.name]["labels"] == {"lesion": 1}
    run_cli("predict", ct, studies / "scan.nii.gz", studies / "reoriented.nii.gz", "--output", output_directory)
    for study in ("scan", "reoriented"):
        found, expected = (
            nib.load(client.fetch_mask(ct.name, study, output_directory)),
            nib.load(output_directory / f"{study}_seg.nii.gz"),
        )
        assert len(np.unique(expected.dataobj)) > 4
        assert np.array_equal(found.dataobj, expected.dataobj)
        np.testing.assert_allclose(found.affine, expected.affine, atol=1e-4)
    run_cli("predict", skin, studies / "photo.jpg", "--output", output_directory)
    found, expected = (
        client.fetch_mask(skin.name, "photo", output_directory),
        read_pixels(output_directory / "photo_seg.png") // 255,
    )
    assert (found.suffix, expected.shape, expected.any()) == (".png", (90, 150), True)
    assert np.array_equal(read_pixels(found), expected)
    as_slicer_asks = client.fetch_mask(
        skin.name, "photo", output_directory, result_extension=".nrrd", result_dtype="uint8"
    )
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(as_slicer_asks)), expected)
    return expected


def check_wrong_weights(client, bundle, status):
    weights = bundle / "models/model.pt"
    good = weights.read_bytes()
    torch.save({"other": torch.zeros(1)}, weights)
    assert client.infer(bundle.name, "photo").status == status
    weights.unlink()
    assert client.infer(bundle.name, "photo").status == status
    weights.write_bytes(good)
    assert client.infer(bundle.name, "photo", model_filename="absent.pt").status == status
    assert client.infer(bundle.name, "photo").status == 200


def check_training(client, bundle, studies, before, **params):
    """One submitted label fine-tunes the weights, and keeps the old ones."""
    old = (bundle / "models/model.pt").read_bytes()
    Image.fromarray(np.roll(before, 20, axis=1)).save(studies.parent / "corrected.png")
    client.submit("photo", studies.parent / "corrected.png")
    client.request_json("POST", f"/train/{bundle.name}?run_sync=true", {"max_epochs": 2, **params})
    after = read_pixels(client.fetch_mask(bundle.name, "photo", studies.parent))
    assert not np.array_equal(after, before)
    assert np.array_equal(after, Segmenter(bundle)(studies / "photo.jpg"))
    assert (bundle / "models/previous/1/model.pt").read_bytes() == old
    start, end = torch.load(io.BytesIO(old)), torch.load(bundle / "models/model.pt")
    largest = max(start, key=lambda name: start[name].numel())
    assert 0 < (end[largest] - start[largest]).abs().max() < 0.02  # two steps away, so not from scratch


@needs_label
@pytest.mark.slow
def test_edgeseg_label(ct_run, skin_run, studies, run_cli, tmp_path):
    ct, skin = shutil.copytree(ct_run, tmp_path / "ct"), shutil.copytree(skin_run, tmp_path / "skin")
    new = shutil.copytree(BUNDLES_DIRECTORY / "evitunet_glas", tmp_path / "new")
    edits = {"labels": {"mole": 1}, "variant": "s0", "image_size": 64, "scale": None, "batch_size": 2}
    (new / "configs/train.json").write_text(json.dumps(read_config(new, "train.json") | edits))
    volume, shear = nib.load(studies / "scan.nii.gz"), np.eye(4)
    shear[1, 2] = 0.2
    nib.save(nib.Nifti1Image(volume.dataobj, volume.affine @ shear), studies / "tilted.nii.gz")
    models = tmp_path / "app/model"

    with run_server(tmp_path, "-m", "edgeseg", "label", ct, skin, new) as client:
        mask = check_masks(client, ct, skin, studies, run_cli)
        tilted = sitk.ReadImage(client.fetch_mask("ct", "tilted", tmp_path))
        corner = (volume.affine @ shear @ [5, 6, 7, 1])[:3] * [-1, -1, 1]
        np.testing.assert_allclose(tilted.TransformIndexToPhysicalPoint((5, 6, 7)), corner, atol=1e-3)
        assert "Access-Control-Allow-Origin" not in client.send("GET", "/info/", None, {"Origin": "null"}).headers
        assert b"takes CT" in client.infer("ct", "photo").content

        assert set(client.request_json("POST", "/batch/infer/ct?run_sync=true")) == {"scan", "reoriented", "tilted"}
        saved = nib.load(studies / "labels/original/reoriented.nii.gz")
        assert np.array_equal(saved.dataobj, Segmenter(ct)(studies / "reoriented.nii.gz"))

        check_wrong_weights(client, models / "skin", 400)
        assert b"submit one first" in client.send("POST", "/train/skin?run_sync=true").content
        # 3D Slicer numbers a mask by its list of segments, which here starts with another model's label.
        organs = np.asarray(saved.dataobj)
        nib.save(nib.Nifti1Image(organs + (organs > 0), saved.affine), tmp_path / "slicer.nii.gz")
        segments = [{"name": name, "idx": id} for id, name in enumerate(["lesion", *Segmenter(ct).labels], 1)]
        assert 8 in organs
        client.submit("reoriented", tmp_path / "slicer.nii.gz", label_info=segments)
        check_training(client, models / "skin", studies, mask)

        # With no weights yet, and in the background with every field of the form, as 3D Slicer trains.
        nib.save(nib.Nifti1Image(mask.T[..., None] * np.uint8(2), np.eye(4)), tmp_path / "slicer.nii.gz")
        segments = [{"name": "lesion", "idx": 1}, {"name": "mole", "idx": 2}]
        client.submit("photo", tmp_path / "slicer.nii.gz", label_info=segments)
        info = client.request_json("GET", "/info/")
        assert info["models"]["new"]["labels"] == {"mole": 1}
        assert b"train first" in client.infer("new", "photo").content
        form = {
            key: value[0] if type(value) is list else value for key, value in info["trainers"]["new"]["config"].items()
        }
        client.request_json("POST", "/train/new", form | {"max_epochs": 30})
        while (task := client.request_json("GET", "/train/"))["status"] in ("SUBMITTED", "RUNNING"):
            time.sleep(0.5)
        assert task["status"] == "DONE", task["details"]
        found = read_pixels(client.fetch_mask("new", "photo", tmp_path))
        assert 2 * (found & mask).sum() / (found.sum() + mask.sum()) > 0.7

        client.request_json("POST", "/train/ct?run_sync=true", {"max_epochs": 1, "pretrained": False})
        retrained = nib.load(client.fetch_mask("ct", "scan", tmp_path)).dataobj
        assert np.array_equal(retrained, Segmenter(models / "ct")(studies / "scan.nii.gz"))
        assert not np.array_equal(retrained, Segmenter(ct)(studies / "scan.nii.gz"))

    with run_server(tmp_path, "-m", "edgeseg", "label", new) as client:
        assert np.array_equal(read_pixels(client.fetch_mask("new", "photo", tmp_path)), found)


@needs_label
@pytest.mark.slow
def test_packed_bundles_in_the_stock_app(ct_run, skin_run, studies, run_cli, tmp_path):
    shutil.copytree(ENVIRONMENT / "monailabel/sample-apps/monaibundle", tmp_path / "app")
    models = tmp_path / "app/model"
    for name, run in (("ct", ct_run), ("skin", skin_run)):
        [release] = create_bundle_archive(shutil.copytree(run, tmp_path / name), None, tmp_path)
        shutil.unpack_archive(tmp_path / f"{release}.zip", models)
    options = "--host 127.0.0.1 --conf models ct,skin --conf zoo_source ngc --conf sam2 false"
    with run_server(tmp_path, "-m", "monailabel.main", "start_server", *options.split()) as client:
        mask = check_masks(client, models / "ct", models / "skin", studies, run_cli)
        check_wrong_weights(client, models / "skin", 500)
        check_training(client, models / "skin", studies, mask, run_id="", tracking="None")


USE_LABELS_CLIENT = """
import json, sys
from monailabel.client import MONAILabelClient

client = MONAILabelClient(input(), tmpdir=".")
path, parameters = client.infer("gaps", "rotated", {"result_extension": ".nrrd", "result_dtype": "uint8"})
client.save_label("rotated", path, params={"label_info": [{"name": "other", "idx": 1}]})
print(json.dumps([client.info(), path, parameters]))
"""
READ_SUBMITTED_CASE = """
import numpy as np
from edgeseg.data.cases import read_case
from edgeseg.monai_label.datastore import StudiesDatastore, build_submitted_case

datastore, labels = StudiesDatastore("studies", extensions=["*.JPG", "*.png", "*.nrrd"]), {"lesion": 1, "hair": 2}
for study in ("rotated", "flipped"):
    np.save(study, read_case(build_submitted_case(datastore, study, labels), "picture", labels)[1])
"""


def run_label_python(directory, code, input=""):
    result = subprocess.run([PYTHON, "-c", code], cwd=directory, input=input, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_label
@pytest.mark.slow
def test_token_label_gaps_and_exif_rotation(tmp_path):
    bundle = shutil.copytree(STORED / "skin_run", tmp_path / "gaps")
    metadata = read_weights_metadata(bundle / "models/model.pt")
    metadata.settings.labels = {"lesion": 3}
    save_weights(bundle / "models/model.pt", torch.load(bundle / "models/model.pt"), metadata)
    (studies := tmp_path / "studies").mkdir()
    image, exif = Image.open(STORED / "images/test/images/phantom_010.png").resize((90, 60)), Image.Exif()
    for study, exif[274] in (("rotated", 6), ("flipped", 3)):
        image.save(studies / f"{study}.JPG", exif=exif)
    rotated, flipped = (Segmenter(bundle)(studies / f"{study}.JPG") for study in ("rotated", "flipped"))
    assert not np.array_equal(flipped, flipped[::-1, ::-1])

    with run_server(tmp_path, "-m", "edgeseg", "label", bundle) as client:
        token, anonymous = client.prefix[1:], Client(client.port)
        assert len(token) >= 32
        routes = client.request_json("GET", "/openapi.json")["paths"]
        requests = [(method.upper(), re.sub("[{}]", "", path)) for path in routes for method in routes[path]]
        requests += [("GET", "/"), ("GET", "/docs"), ("GET", "/static/favicon.ico"), ("POST", "/reload")]
        for anonymous.prefix in ("", f"/{token[:-1]}", f"/{token}0", "/%C3%A9"):
            assert {anonymous.send(method, path).status for method, path in requests} == {403}
        assert client.send("GET", "/info").headers["Location"].endswith(f"/{token}/info/")

        url = f"http://127.0.0.1:{client.port}/{token}"
        info, path, parameters = json.loads(run_label_python(tmp_path, USE_LABELS_CLIENT, url))
        stored_mask = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / path))
        assert np.array_equal(stored_mask, np.rot90(rotated))
        # Slicer creates a segment for each of the app's labels, and gives the n-th of the model's to the value n.
        assert info["labels"] == ["lesion"]
        for names in (parameters["label_names"], info["models"]["gaps"]["labels"]):
            assert list(names).index("lesion") + 1 == names["lesion"] == stored_mask.max() == 3
        assert b"submit one first" in client.send("POST", "/train/gaps?run_sync=true").content

        segments = [{"name": "lesion", "idx": 3}]
        client.submit("rotated", tmp_path / path, label_info=segments)
        png = client.fetch_mask("gaps", "flipped", tmp_path)
        assert np.array_equal(read_pixels(png), flipped[::-1, ::-1])
        client.submit("flipped", png, label_info=[*segments, {"name": "hair", "idx": 4}])

        process = psutil.Process(client.process_id)
        assert token not in str([process.cmdline(), process.environ()])
    files = [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert files == [tmp_path / "server.log"]
    assert os.name == "nt" or files[0].stat().st_mode & 0o077 == (tmp_path / "app").stat().st_mode & 0o077 == 0

    run_label_python(tmp_path, READ_SUBMITTED_CASE)
    assert np.array_equal(np.load(tmp_path / "flipped.npy"), flipped // 3)
    assert np.array_equal(np.load(tmp_path / "rotated.npy"), np.where(rotated, 1, 255))  # hair was not annotated


def test_tokens(monkeypatch):
    assert resolve_token(None) != resolve_token(None)
    monkeypatch.setenv("EDGESEG_LABEL_TOKEN", "fixed")
    assert resolve_token(None) == "fixed"
    assert [resolve_token(token) for token in ("", "my-Token_1")] == ["", "my-Token_1"]
    for token in ("a/b", "a b", "a?b", "..", "é"):
        with pytest.raises(InputError, match="token is a URL path segment"):
            resolve_token(token)


@pytest.mark.parametrize("name", ["model/skin_run/docs/README.md", "model/skin_run", "logs/app.log"])
def test_a_users_file_in_the_app_is_not_replaced(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        prepare_app([STORED / "skin_run"], tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_edits_in_the_app_survive_a_restart_with_new_weights(tmp_path):
    bundle, app = shutil.copytree(STORED / "skin_run", tmp_path / "skin"), tmp_path / "app"
    (bundle / "models").rename(tmp_path / "models")
    prepare_app([bundle], app)
    edited = {path: path.read_text() + "\n\n" for path in (app / "main.py", app / "model/skin/configs/train.json")}
    for path, text in edited.items():
        path.write_text(text)
    (tmp_path / "models").rename(bundle / "models")
    prepare_app([bundle], app)
    assert {path: path.read_text() for path in edited} == edited
    assert (app / "model/skin/models/model.pt").read_bytes() == (bundle / "models/model.pt").read_bytes()


def test_an_app_of_format_1_is_upgraded(tmp_path):
    shutil.copytree(STORED / "skin_run", tmp_path / "model/skin_run")
    header = "# Written by `edgeseg label` at every start.\n"
    (tmp_path / "main.py").write_text(f"{header}from edgeseg.publish.label_app import App  # noqa: F401\n")
    prepare_app([STORED / "skin_run"], tmp_path)
    assert "from edgeseg.monai_label.app import App" in (tmp_path / "main.py").read_text()


def test_a_restart_keeps_trained_weights_and_refuses_other_weights(skin_run, tiled_run, tmp_path):
    app, models = tmp_path / "app", tmp_path / "app/model/run/models"
    prepare_app([skin_run], app)
    shutil.copytree(skin_run / "models", models / "previous/1")
    state = torch.load(models / "model.pt")
    next(iter(state.values())).add_(1)
    torch.save(state, models / "model.pt")
    prepare_app([skin_run], app)
    prepare_app([models.parent], app)
    with pytest.raises(InputError, match="do not come from"):
        prepare_app([tiled_run], app)
    torch.testing.assert_close(torch.load(models / "model.pt"), state)


def test_bad_arguments(skin_run, tiled_run, run_cli_expecting_error, tmp_path):
    assert "no directory of studies" in run_cli_expecting_error(
        "label", skin_run, "--studies", tmp_path / "none", "--app", tmp_path
    )
    with pytest.raises(InputError, match="need a name each"):
        prepare_app([skin_run, tiled_run], tmp_path)
    (tmp_path / "main.py").write_text("mine")
    with pytest.raises(InputError, match="holds another app"):
        prepare_app([skin_run], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
