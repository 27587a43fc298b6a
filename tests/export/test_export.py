"""An exported file gives torch's masks: through edgeseg, in plain ONNX Runtime, without torch and in a browser."""

import io
import json
import logging
import os
import re
import shutil
import subprocess
import sysconfig
import threading
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import nibabel as nib
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from edgeseg import Segmenter
from edgeseg.bundle.config import read_bundle_settings
from edgeseg.bundle.network import build_network
from edgeseg.bundle.weights import load_weights, save_weights
from edgeseg.inference.runners.onnx_runner import OnnxRunner, create_session
from edgeseg.inference.runners.torch_runner import TorchRunner
from edgeseg.inference.segmentation import segment_image
from edgeseg.io.reading import read_image
from edgeseg.metadata import WeightsMetadata
from edgeseg.settings import Settings
from edgeseg.utils.package import BUNDLES_DIRECTORY

ROOT = Path(__file__).parents[2]
SHIPPED = BUNDLES_DIRECTORY / "mambaulite_isic2017"
PAGE = ROOT / "examples" / "browser"
TINY = """
import torch

class Tiny(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels, fault):
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)
        self.fault = fault

    def forward(self, x):
        return 20 * super().forward(x.flip(3) - 0.5 if self.fault and torch.compiler.is_exporting() else x - 0.5)
"""


@pytest.fixture(scope="module")
def exported(run_cli, tmp_path_factory):
    """A run's file, exported once."""
    directory = tmp_path_factory.mktemp("exported")

    def file(run):
        path = directory / f"{run.parent.name}.onnx"
        if not path.exists():
            run_cli("export", run, "--output", path)
        return path

    return file


@pytest.fixture
def tiny(copy_bundle_to_tmp):
    """A bundle of one random convolution, which exports in a second."""

    def make(labels, scale=None, fault=False):
        definition = {"_target_": "scripts.tiny.Tiny", "in_channels": 3, "out_channels": "$@settings.out_channels"}
        bundle = copy_bundle_to_tmp("mambaulite_ph2", network_def=definition | {"fault": fault})
        (bundle / "scripts").mkdir()
        (bundle / "scripts" / "tiny.py").write_text(TINY)
        settings = Settings("picture", read_bundle_settings(bundle).network, labels, 32, scale=scale)
        torch.manual_seed(0)
        record = WeightsMetadata(settings, {"train": ["Jane Doe"]}, arguments={"in_channels": 3, "fault": fault})
        save_weights(bundle / "models" / "model.pt", build_network(bundle, settings).state_dict(), record)
        return bundle

    return make


def first_image(data):
    return sorted((data / "test" / "images").iterdir())[0]


def saved(directory):
    [path] = directory.glob("*_seg.*")
    return np.asarray(nib.load(path).dataobj if path.suffix == ".gz" else Image.open(path))


def float32_mask(bundle, path):
    """From the plain network, since `Segmenter` may compute in bfloat16."""
    weights = bundle / "models" / "model.pt"
    settings = read_bundle_settings(bundle, weights)
    runner = TorchRunner(
        load_weights(build_network(bundle, settings), weights, settings), settings, torch.device("cpu")
    )
    return segment_image(read_image(path, settings.kind), runner, settings)


def assert_same(mask, expected):
    assert mask.shape == expected.shape and len(np.unique(expected)) > 1
    assert np.mean(mask == expected) >= 0.999


def blobs(height, width):
    coarse = np.random.default_rng(1).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height)))


def test_the_file_gives_the_masks_of_torch(run_and_data, exported, run_cli, tmp_path):
    run, data = run_and_data
    file, image = exported(run), first_image(data)
    run_cli("predict", file, image, "--output", tmp_path / "alone")
    run_cli("predict", run, image, "--weights", file, "--output", tmp_path / "weights")
    mask = Segmenter(file)(image)
    assert_same(mask, float32_mask(run, image))
    for directory in ("alone", "weights"):
        assert np.array_equal(saved(tmp_path / directory), mask * (255 if mask.ndim == 2 else 1))


def test_the_file_is_standard_and_names_no_path_or_case(run_and_data, exported):
    content = exported(run_and_data[0]).read_bytes()
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""] and not model.functions
    expected = ["image", "mask", "scores"] + ["distances"] * Segmenter(run_and_data[0]).settings.has_objects
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == expected
    for private in (str(ROOT), "site-packages", "phantom_"):
        assert private.encode() not in content


def test_an_image_of_any_size_in_plain_onnx_runtime(skin_run, image_dataset, exported):
    session, segmenter = create_session(exported(skin_run)), Segmenter(skin_run)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == {"background": 0, "lesion": 1}
    for size in ((1, 1), (1, 90), (30, 200), (1500, 1000), (48, 48)):
        pixels = np.asarray(Image.open(first_image(image_dataset)).resize(size))
        mask, scores = session.run(None, {"image": pixels})
        assert (mask.dtype, mask.shape, scores.shape) == (np.uint8, size[::-1], (2, 48, 48))
        assert np.mean(mask == segmenter(pixels)) >= 0.999
        np.testing.assert_allclose(scores.sum(0), 1, atol=1e-6)
    assert mask.any() and np.array_equal(scores.argmax(0), mask)


def test_single_ct_slices_in_plain_onnx_runtime(ct_dataset, exported, run_cli, tmp_path):
    options = ["--config", "paper", "--config", "unet", "--set", "network_def#features=[4,4,4,4,4,4]"]
    options += ["--image-size", 64, "--epochs", 1, "--batch-size", 8]
    run_cli("train", "evitunet_synapse", "--data", ct_dataset, "--output", run := tmp_path / "run", *options)
    session, volume = create_session(exported(run)), read_image(first_image(ct_dataset), "ct")
    assert "patient's left" in session.get_modelmeta().custom_metadata_map["orientation"]
    mask, scores = session.run(None, {"image": volume.read_axial_slices()})
    assert scores.shape == (len(mask), 9, 64, 64)
    assert len(np.unique(mask)) > 1
    assert_same(mask, volume.axial(float32_mask(run, first_image(ct_dataset))))


def test_ct_slices_with_neighbours_in_plain_onnx_runtime(ct_run, ct_dataset, exported):
    session, volume = create_session(exported(ct_run)), read_image(first_image(ct_dataset), "ct")
    assert "(slices, 5, height, width)" in session.get_modelmeta().custom_metadata_map["orientation"]
    slices = volume.read_axial_slices()  # 8 mm apart, and 320 mm wide
    padded = np.pad(slices, [(2, 2), (0, 0), (0, 0)], "edge")
    padded = np.pad((padded[:-1] + padded[1:]) / 2, [(0, 0), (6, 7), (6, 7)], constant_values=-1024)
    centre = np.pad(slices, [(0, 0), (6, 7), (6, 7)], constant_values=-1024)
    inputs = np.stack([padded[:-3], padded[1:-2], centre, padded[2:-1], padded[3:]], 1)
    mask, scores = session.run(None, {"image": inputs})
    assert scores.shape == (len(mask), 9, 64, 64)
    assert np.mean(mask[:, 6:-7, 6:-7] == volume.axial(float32_mask(ct_run, first_image(ct_dataset)))) > 0.95


def test_a_turned_scan_that_is_not_square(ct_run, ct_dataset, exported, tmp_path):
    scan = nib.load(first_image(ct_dataset)).slicer[:, 9:-4].as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(scan, path := tmp_path / "scan.nii")
    assert_same(Segmenter(exported(ct_run))(path), float32_mask(ct_run, path))


@pytest.mark.parametrize(("labels", "scale"), [({"a": 7, "b": 1, "c": 200}, None), ({"a": 9}, 0.5)])
def test_label_ids_tiles_flips_and_averages(labels, scale, tiny, run_cli, tmp_path):
    bundle, file, pixels = tiny(labels, scale), tmp_path / "model.onnx", blobs(150, 211)
    run_cli("export", bundle, "--output", file)
    assert b"Jane Doe" not in file.read_bytes()
    for flips in (False, True):
        assert_same(Segmenter(file, flips=flips)(pixels), Segmenter(bundle, flips=flips)(pixels))
    assert_same(Segmenter(bundle, [file, bundle / "models" / "model.pt"])(pixels), Segmenter(bundle)(pixels))
    assert Segmenter(file)(pixels[:1, :1]).shape == (1, 1)
    runner = OnnxRunner(file)
    assert set(np.unique(runner.session.run(["mask"], {"image": blobs(64, 64)})[0])) == {0, *labels.values()}
    if scale:
        assert runner.session.get_inputs()[0].shape == [64, 64, 3]
        assert json.loads(runner.metadata["tiling"]) == {"tile": 64, "overlap": 0.25}


def test_a_mismatch_writes_nothing(tiny, run_cli_expecting_error, tmp_path):
    (file := tmp_path / "out" / "model.onnx").parent.mkdir()
    file.write_text("the last good one")
    assert "differs from PyTorch's" in run_cli_expecting_error(
        "export", tiny({"a": 1}, fault=True), "--output", file, "--overwrite"
    )
    assert [path.read_text() for path in file.parent.glob("*.onnx")] == ["the last good one"]


def test_refusals(skin_run, tiled_run, image_dataset, ct_dataset, exported, run_cli_expecting_error, tmp_path):
    file, predict = exported(skin_run), [first_image(image_dataset), "--output", tmp_path]
    out = ["--output", tmp_path / "model.onnx"]
    assert "ends in .onnx" in run_cli_expecting_error("export", skin_run, "--output", tmp_path / "model.pt")
    assert "no weights file" in run_cli_expecting_error("export", "evitunet_glas", *out)
    assert "does not speed up MambaULite" in run_cli_expecting_error(
        "export", skin_run, *out, "--int8", "--data", image_dataset
    )
    assert "nowhere" in run_cli_expecting_error("export", tiled_run, *out, "--int8", "--data", tmp_path / "nowhere")
    assert not any(tmp_path.iterdir())
    assert "no ONNX file" in run_cli_expecting_error("predict", tmp_path / "none.onnx", *predict)
    assert "CPU only" in run_cli_expecting_error("predict", file, *predict, "--device", "cuda")
    assert "its own weights" in run_cli_expecting_error(
        "predict", file, *predict, "--weights", skin_run / "models" / "model.pt"
    )
    assert "takes 2D images" in run_cli_expecting_error("predict", file, first_image(ct_dataset), "--output", tmp_path)
    (tmp_path / "short.onnx").write_bytes(file.read_bytes()[:5000])
    assert "truncated" in run_cli_expecting_error("predict", tmp_path / "short.onnx", *predict)
    model = onnx.load(file)
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "foreign.onnx")
    assert "no metadata of its settings" in run_cli_expecting_error("predict", tmp_path / "foreign.onnx", *predict)


def test_int8_is_smaller_and_keeps_dice(ct_run, ct_dataset, exported, run_cli, caplog, tmp_path):
    file, image = tmp_path / "int8.onnx", first_image(ct_dataset)
    with caplog.at_level(logging.INFO, "edgeseg"):
        run_cli("export", ct_run, "--output", file, "--int8", "--data", ct_dataset)
    before, after = map(float, re.findall(r"Dice ([\d.]+) .* ms", caplog.text))
    assert before > 0.6 and before - after <= 0.005
    assert file.stat().st_size < exported(ct_run).stat().st_size / 3
    assert [opset.domain for opset in onnx.load(file).opset_import] == [""]
    assert np.mean(Segmenter(file)(image) == Segmenter(exported(ct_run))(image)) > 0.99


def test_int8_that_loses_dice_is_refused(tiny, run_cli, run_cli_expecting_error, tmp_path):
    """Calibrated on flat grey, the file clips every real activation."""
    bundle, data = tiny({"a": 1}), tmp_path / "data"
    for split, pixels in (("train", np.full((40, 40, 3), 127, np.uint8)), ("val", blobs(40, 40))):
        for directory, array in (("images", pixels), ("labels", Segmenter(bundle)(pixels) * 255)):
            (data / split / directory).mkdir(parents=True)
            Image.fromarray(array).save(data / split / directory / f"{split}.png")
    assert "lowers Dice" in run_cli_expecting_error(
        "export", bundle, "--output", tmp_path / "a.onnx", "--int8", "--data", data
    )
    assert not list(tmp_path.glob("*.onnx"))


def test_the_shipped_file_is_that_of_the_shipped_weights(image_dataset):
    file = SHIPPED / "models" / "model.onnx"
    assert file.stat().st_size < 3e6
    OnnxRunner(file).require_export_of(SHIPPED / "models" / "model.pt")
    assert Segmenter(file).settings == Segmenter(SHIPPED).settings
    assert_same(Segmenter(file)(first_image(image_dataset)), float32_mask(SHIPPED, first_image(image_dataset)))


def test_onnx_runtime_reports_to_nobody(run_python):
    code = "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', 0); import edgeseg.export.onnx_export; "
    code += "print('onnxruntime' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    assert run_python("-c", code).stdout.split()[-2:] == ["False", "1"]


@pytest.mark.slow
def test_the_install_without_torch(skin_run, ct_run, image_dataset, ct_dataset, exported, run_python, tmp_path):
    source, home = tmp_path / "source", tmp_path / "edge"
    for name in ("common", "bundles"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "models", "eval"))
    for name in ("setup.py", "pyproject.toml", "requirements.txt", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    models = Path("bundles", SHIPPED.name, "models")
    shutil.copytree(skin_run / "models", source / models)
    shutil.copy(exported(skin_run), source / models / "model.onnx")
    run_python("-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    venv.create(home, with_pip=True)
    scripts, packages = (Path(sysconfig.get_path(name, "venv", {"base": str(home)})) for name in ("scripts", "purelib"))

    def run(program, *arguments, status=0):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run([scripts / program, *arguments], cwd=home, env=env, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stderr if status else result.stdout

    run("pip", "install", "--no-compile", "--requirement", ROOT / "requirements-edge.txt")
    run("pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    assert not any(packages.glob("torch*")) and not any(packages.glob("monai*"))

    picture, scan = first_image(image_dataset), tmp_path / "scan.nii.gz"
    shutil.copy(first_image(ct_dataset), scan)
    run("edgeseg", "predict", SHIPPED.name, picture, "--output", "picture", "--preview")
    assert_same(saved(home / "picture") // 255, float32_mask(skin_run, picture))
    run("edgeseg", "predict", exported(ct_run), scan, "--output", "scan", "--preview")
    assert_same(saved(home / "scan"), float32_mask(ct_run, scan))
    code = f"import sys, edgeseg; print(edgeseg.Segmenter('{SHIPPED.name}')(sys.argv[1]).sum())"
    assert int(run("python", "-c", code, picture)) == np.count_nonzero(saved(home / "picture"))
    assert re.search(r"Latency +\d.*Weights +model.onnx, \d\.\d MB", run("edgeseg", "benchmark", SHIPPED.name), re.S)
    assert sum(Path(at, name).lstat().st_size for at, _, names in os.walk(home) for name in names) < 900e6

    predict = ["edgeseg", "predict", SHIPPED.name, picture, "--output", "refused"]
    assert "needs PyTorch" in run(*predict, "--weights", skin_run / "models" / "model.pt", status=1)
    shutil.copy(ct_run / "models" / "model.pt", packages / "edgeseg" / models)
    assert "is stale" in run(*predict, status=1)


@pytest.fixture
def site(tmp_path):
    """The example's directory, served on loopback."""
    runtime = Path("node_modules", "onnxruntime-web", "dist")
    if not (PAGE / runtime).is_dir():
        pytest.skip("needs onnxruntime-web: run `npm install --prefix examples/browser`")
    directory = Path(shutil.copytree(PAGE, tmp_path / "site", ignore=shutil.ignore_patterns("node_modules", "*.onnx")))
    (directory / runtime).mkdir(parents=True)
    for name in ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"):
        shutil.copy(PAGE / runtime / name, directory / runtime)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield directory, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page()


@pytest.mark.slow
def test_the_browser_gives_the_mask_of_python(site, page, skin_run, tiled_run, image_dataset, exported, tmp_path):
    directory, address = site
    shutil.copy(exported(skin_run), directory / "model.onnx")
    exif, photo = Image.Exif(), tmp_path / "turned.jpg"
    exif[274] = 6
    Image.open(first_image(image_dataset)).resize((300, 200)).save(photo, exif=exif)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    page.get_by_text("Choose an image.").wait_for()
    assert all(url.startswith(address) for url in requests) and f"{address}model.onnx" in requests

    requests.clear()
    for path in (first_image(image_dataset), photo):
        page.set_input_files("#image", path)
        with page.expect_download() as download:
            page.click(f"#save[download='{path.stem}_seg.png']")
        mask = np.asarray(Image.open(download.value.path()).convert("L")) // 255
        assert_same(mask, float32_mask(skin_run, path))
    assert all(url.startswith("blob:") for url in requests)
    drawn = np.asarray(Image.open(io.BytesIO(page.locator("#view").screenshot())).convert("RGB"))
    assert 0 < (drawn == (0, 255, 102)).all(2).sum() < mask.sum() / 2

    page.set_input_files("#image", directory / "index.html")
    page.get_by_text("Cannot use index.html").wait_for()
    assert page.is_hidden("#view") and page.is_hidden("#save")
    shutil.copy(exported(tiled_run), directory / "model.onnx")
    page.route("**/model.onnx", lambda route: route.continue_())  # which also bypasses the browser's cache
    page.reload()
    page.get_by_text("not of tiles or CT").wait_for()
