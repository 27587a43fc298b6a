"""A model card describes the weights that it is packed with, and no others."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from markdown import markdown
from monai.networks.nets import UNet
from monai.transforms import LoadImage, Orientation
from PIL import Image
from scipy.ndimage import binary_erosion, gaussian_filter

from edgeseg import Segmenter
from edgeseg.bundle.card_checksums import read_checksums, read_edited_items
from edgeseg.bundle.config import find_existing_weights, read_bundle_settings, read_config
from edgeseg.bundle.copying import build_configs_for_settings, parse_config_settings
from edgeseg.bundle.model_card import TrainingSummary, build_card
from edgeseg.bundle.weights import save_weights
from edgeseg.export.archive import create_bundle_archive
from edgeseg.metadata import WeightsMetadata
from edgeseg.settings import Settings
from edgeseg.utils.hashing import compute_file_hash
from edgeseg.utils.package import BUNDLES_DIRECTORY

STORED = Path(__file__).parents[1] / "formats/format_1"
SHIPPED = BUNDLES_DIRECTORY / "mambaulite_isic2017"
HEADINGS = ["Data", "Training configuration", "Input", "Output", "Performance", "Commands", "References", "License"]
SHORT_RUN = [
    "--data",
    STORED / "images",
    "--image-size",
    32,
    "--epochs",
    1,
    "--set",
    "optimizer#_target_=torch.optim.AdamW",
]


def pack_and_extract(bundle, weights, directory):
    [release] = create_bundle_archive(bundle, weights, directory)
    shutil.unpack_archive(directory / f"{release}.zip", directory)
    return directory / bundle.name


def read_readme(bundle):
    return (bundle / "docs/README.md").read_text("utf-8")


def assert_own_card(bundle):
    metadata = read_config(bundle, "metadata.json")
    text = read_readme(bundle) + (bundle / "docs/data_license.txt").read_text() + json.dumps(metadata)
    assert not re.findall(r"ISIC|Codella|CC0|0\.849|dermoscopy|DINOv2|edgeseg authors|teacher", text)
    assert list(metadata["changelog"]) == [metadata["version"]]
    assert re.findall(r"^## (.*)", read_readme(bundle), re.MULTILINE) == HEADINGS


@pytest.mark.parametrize("bundle", sorted(BUNDLES_DIRECTORY.glob("*/configs")), ids=lambda path: path.parent.name)
def test_shipped_checksums_are_current(bundle):
    bundle, advice = bundle.parent, "run tools/update_card_checksums.py"
    weights = find_existing_weights(bundle)
    assert not read_edited_items(bundle), advice
    assert read_checksums(bundle)[0] == (weights and compute_file_hash(weights)), advice


def test_a_shipped_bundle_keeps_its_card_only_with_its_own_weights(tmp_path):
    packed = pack_and_extract(SHIPPED, None, tmp_path / "own")
    for bundle in (packed, pack_and_extract(packed, None, tmp_path / "again")):
        assert read_readme(bundle) == read_readme(SHIPPED)
        assert read_config(bundle, "metadata.json")["changelog"] == read_config(SHIPPED, "metadata.json")["changelog"]
    assert re.findall(r"^## (.*)", read_readme(SHIPPED), re.MULTILINE) == HEADINGS

    (packed / "docs/README.md").write_text("Dice 0.849, edited for the shipped weights")
    other = pack_and_extract(
        packed, Path(shutil.copy(STORED / "skin_run/models/model.pt", tmp_path)), tmp_path / "other"
    )
    assert_own_card(other)
    assert "Apache" not in read_config(other, "metadata.json")["weights_license"]


def test_a_format_1_run_gets_its_own_card_and_keeps_edits(tmp_path):
    run = shutil.copytree(STORED / "skin_run", tmp_path / "run")
    packed = pack_and_extract(run, None, tmp_path / "first")
    assert_own_card(packed)
    assert "8 train, 2 val, 2 test" in read_readme(packed)
    assert "| learning_rate | 0.02 |" in read_readme(packed)
    assert read_config(packed, "metadata.json")["name"] == "run"

    (run / "docs/data_license.txt").write_text("Our clinic's data")
    (run / "configs/metadata.json").write_text(json.dumps(read_config(run, "metadata.json") | {"authors": "Us"}))
    for index, (bundle, weights) in enumerate([(run, None), (SHIPPED, run / "models/model.pt")]):
        packed = pack_and_extract(bundle, weights, tmp_path / str(index))
        assert_own_card(packed)
        assert (packed / "docs/data_license.txt").read_text() == "Our clinic's data"
        assert read_config(packed, "metadata.json")["authors"] == "Us"


def test_a_run_has_its_own_card_and_only_a_fine_tune_inherits_terms(run_cli, copy_bundle_to_tmp, tmp_path):
    terms = read_config(SHIPPED, "metadata.json").get("weights_license", "Apache License 2.0.")
    run_cli("train", SHIPPED, "--output", tmp_path / "new", *SHORT_RUN)
    initial_weights = shutil.copy(SHIPPED / "models/model.pt", tmp_path)
    run_cli("train", SHIPPED, "--output", tmp_path / "tuned", "--weights", initial_weights, *SHORT_RUN)
    Path(initial_weights).unlink()
    for bundle in (tmp_path / "new", pack_and_extract(tmp_path / "new", None, tmp_path / "packed")):
        assert_own_card(bundle)
        assert "carry over" not in read_readme(bundle)
    assert "on the validation cases" in read_readme(tmp_path / "packed/new")
    for bundle in (tmp_path / "tuned", pack_and_extract(tmp_path / "tuned", None, tmp_path / "packed")):
        assert "weights of mambaulite_isic2017, whose terms carry over" in read_readme(bundle)
        assert read_config(bundle, "metadata.json")["weights_license"].endswith(terms)
        assert "0.849" not in read_readme(bundle)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_weights_trained_in_a_bundle_directory_get_their_own_card(fine_tune, copy_bundle_to_tmp, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    bundle = copy_bundle_to_tmp(SHIPPED)
    options = {
        "dataset_dir": str(STORED / "images"),
        "image_size": 32,
        "epochs": 1,
        "optimizer#_target_": "torch.optim.AdamW",
    }
    options |= {"weights": str(bundle / "models/model.pt")} if fine_tune else {}
    monai.bundle.run(config_file=str(bundle / "configs/train.json"), logging_file=False, **options)
    readme = read_readme(pack_and_extract(bundle, None, tmp_path / "packed"))
    assert "| epochs | 1 |" in readme
    assert "0.849" not in readme
    assert ("mambaulite_isic2017, whose terms carry over" in readme) == fine_tune


def test_label_text_stays_text():
    names = ["<img src=x>", "a|b", "[link](http://example.org)", "**bold** _it_ `code`", "&amp;", "left_kidney", "x\\"]
    settings = Settings("picture", "MambaULite", {name: id for id, name in enumerate(names, 1)}, 32)
    readme = build_card("run", {"version": "1"}, settings, TrainingSummary())["docs/README.md"].decode()
    page = ElementTree.fromstring(f"<body>{markdown(readme, extensions=['tables', 'fenced_code'])}</body>")
    plain_texts = [element.text for element in page.iter() if len(element) == 0]
    assert {*names, f"Segments {', '.join(names)} in RGB images."} <= set(plain_texts)


def test_configs_get_the_settings_that_they_do_not_name_yet():
    changes = {"field_of_view": 300, "slice_offsets": [-5, 0, 5], "component_rules": {"liver": {"min_fraction": 1}}}
    settings = replace(read_bundle_settings(STORED / "ct_run"), **changes)
    configs = build_configs_for_settings(STORED / "ct_run", settings, {})
    assert (
        parse_config_settings(configs["inference.json"]) == parse_config_settings(configs["evaluate.json"]) == settings
    )
    image = configs["metadata.json"]["network_data_format"]["inputs"]["image"]
    assert (image["num_channels"], image["channel_def"]["0"]) == (3, "axial slice at -5 mm towards the head")


def resize(array, shape):
    return F.interpolate(torch.as_tensor(array.copy()).float()[None], tuple(shape), mode="bilinear", antialias=True)[
        0
    ].numpy()


def segment_volume_as_described(network, description, path):
    """Follows the card's Input and Output sections, with no code of edgeseg's."""
    oriented = (orient := Orientation(axcodes=description["orientation"]))(LoadImage(ensure_channel_first=True)(path))
    volume, spacing, (low, high) = oriented[0].numpy(), np.array(oriented.pixdim), description["window"]
    windowed = np.pad((volume.clip(low, high) - low) / (high - low), [(200, 200), (200, 200), (0, 0)])
    steps = np.maximum(4 // spacing[:2], 1).astype(int)
    body = binary_erosion(volume[:: steps[0], :: steps[1]] > -120, np.ones((3, 3, 1)))
    field_of_view, classes, count = description["field_of_view"], np.zeros(windowed.shape), volume.shape[2]
    centre = np.argwhere(body)[:, :2].mean(0) * steps + 0.5 if field_of_view else np.array(volume.shape[:2]) / 2
    for index in range(count):
        width = (volume.shape * spacing)[:2].max()
        if field_of_view:
            radii = (abs(np.argwhere(body[..., index]) * steps + 0.5 - centre) + 1.5 * steps) * spacing[:2]
            width = next(w for w in field_of_view * np.arange(1, 9, 0.05) if w >= 2 * radii.max(initial=0))
        size = np.round(width / spacing[:2]).astype(int)
        start = np.round(centre - size / 2).astype(int) + 200
        square = np.s_[start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
        positions = (index + np.array(description["slice_offsets"]) / spacing[2]).clip(0, count - 1)
        channels = np.stack([windowed[square] @ (1 - abs(np.arange(count) - z)).clip(0) for z in positions])
        logits = network(torch.from_numpy(resize(channels, description["spatial_shape"]))[None])[0]
        classes[(*square, index)] = resize(logits.numpy(), size).argmax(0)
    oriented[0] = torch.from_numpy(classes[200:-200, 200:-200])
    return orient.inverse(oriented)[0].numpy()


def segment_image_as_described(network, description, path):
    image = np.asarray(Image.open(path))
    tile = description["tile_size"]
    regions, window = [np.s_[:, :]], 1
    if tile:
        counts = [int(np.ceil((length - tile) / (0.75 * tile))) + 1 for length in image.shape[:2]]
        tops, lefts = (np.linspace(0, image.shape[axis] - tile, counts[axis]).round().astype(int) for axis in (0, 1))
        regions = [np.s_[top : top + tile, left : left + tile] for top in tops for left in lefts]
        window = np.outer(*[np.bartlett(tile + 2)[1:-1]] * 2)
    total = np.zeros((3, *image.shape[:2]))
    for region in regions:
        resized = np.array(Image.fromarray(image[region]).resize(description["spatial_shape"], Image.BILINEAR))
        logits = network(torch.from_numpy(resized).permute(2, 0, 1)[None] / 255)[0]
        total[:, *region] += resize(logits.numpy(), image[region].shape[:2]) * window
    return total.argmax(0)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "ct", "window": (-100, 300)},
        {"kind": "ct", "window": (-100, 300), "field_of_view": 100, "slice_offsets": [-4, 0, 7]},
        {"kind": "picture"},
        {"kind": "picture", "scale": 0.8},
    ],
)
@torch.no_grad()
def test_the_described_input_gives_the_mask_of_predict(changes, copy_bundle_to_tmp, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = Settings(network="UNet", labels={"a": 3, "b": 7}, image_size=32, **changes)
    arguments = {"spatial_dims": 2, "channels": [4, 8], "strides": [2]}
    network_def = {"_target_": "monai.networks.nets.UNet", "_requires_": "@import_code", **arguments}
    network_def |= {name: f"$@settings.{name}" for name in ("in_channels", "out_channels")}
    bundle = copy_bundle_to_tmp(
        "evitunet_synapse" if settings.kind == "ct" else "evitunet_glas", network_def=network_def
    )
    (bundle / "configs/train.json").write_text(
        json.dumps(read_config(bundle, "train.json") | {"network_def": network_def})
    )
    torch.manual_seed(0)
    state = UNet(in_channels=settings.in_channels, out_channels=3, **arguments).state_dict()
    save_weights(tmp_path / "model.pt", state, WeightsMetadata(settings, arguments=arguments))
    packed = pack_and_extract(bundle, tmp_path / "model.pt", tmp_path / "zoo")
    network = monai.bundle.load(packed.name, bundle_dir=packed.parent, device="cpu").eval()
    description = read_config(packed, "metadata.json")["network_data_format"]["inputs"]["image"]
    assert all(step in read_readme(packed) for step in description["preprocessing"])

    texture = gaussian_filter(np.random.default_rng(0).normal(size=(90, 70, 6)), (2, 2, 0))
    if settings.kind == "ct":
        x, y, z = np.indices(texture.shape)
        body = ((x - 50) / (20 + 3 * z)) ** 2 + ((y - 30) / 22) ** 2 < 1
        volume = np.where(body, (texture * 600 + 60).clip(-100), -1000).astype(np.int16)
        nib.save(nib.Nifti1Image(volume, np.diag([1.5, 1.5, -5, 1])), path := tmp_path / "volume.nii")
        classes = segment_volume_as_described(network, description, path)
    else:
        Image.fromarray((texture[..., :3] * 400 + 128).clip(0, 255).astype(np.uint8)).save(path := tmp_path / "a.png")
        classes = segment_image_as_described(network, description, path)
    expected = Segmenter(packed)(path)
    assert np.unique(expected).tolist() == [0, 3, 7]
    assert np.mean(np.array([0, 3, 7])[classes.astype(int)] == expected) > 0.99
