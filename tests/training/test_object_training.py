"""Training with the distance channel, and every entry point with the resulting weights."""

import json
from dataclasses import replace

import monai.bundle
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

from edgeseg import Segmenter
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.weights import load_for_fine_tuning, save_weights
from edgeseg.metadata import WeightsMetadata
from edgeseg.settings import Settings
from edgeseg.training.losses import CrossEntropy, InstanceLoss, MaskedLoss
from edgeseg.transforms.distance_targets import encode_distances
from edgeseg.transforms.reading import ReadCased
from edgeseg.transforms.sampling import ToSamplesd

SETTINGS = Settings("picture", "Net", {"nucleus": 1}, 16, scale=0.5, pixel_size=0.25, instance_radius=8)
SMALL_NETWORK = {
    "pretrained": False,
    "variant": None,
    "network_def": {
        "_target_": "monai.networks.nets.UNet",
        "_requires_": "@import_code",
        "spatial_dims": 2,
        "in_channels": "$@settings.in_channels",
        "out_channels": "$@settings.out_channels",
        "channels": [12, 16, 16],
        "strides": [1, 2],
        "norm": "batch",
    },
}


def save_case(directory, name, seed):
    """Save four pairs of touching discs, which are brightest at their centres."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:64, :64]
    centres = [np.add([top, left], rng.integers(-2, 3, 2)) for top in (16, 48) for left in (16, 48)]
    distances = np.array([np.hypot(y - top, x - left - shift) for top, left in centres for shift in (-6, 6)])
    ids = (distances.argmin(0) + 1) * (distances.min(0) < 7)
    pixels = np.where(ids, 255 - 20 * distances.min(0), rng.integers(40, size=ids.shape))
    for part, values in (("images", pixels), ("labels", ids)):
        (directory / part).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(values.astype(np.uint8)).save(directory / part / f"{name}.png")
    return {"image": str(directory / "images" / f"{name}.png"), "label": str(directory / "labels" / f"{name}.png")}


def test_distance_target_falls_between_touching_objects():
    assert encode_distances(np.array([[0, 1, 1, 1, 2, 2, 2, 0]]), 8).tolist() == [[0, 68, 201, 68, 68, 201, 68, 0]]


def test_samples_follow_the_pixel_size_and_keep_ignored_pixels(tmp_path):
    case = save_case(tmp_path, "a", 0) | {"label_ids": {"nucleus": 1, "ignore": 8}}
    for extra, size in (({}, 32), ({"pixel_size": 0.5}, 64)):
        [sample] = ToSamplesd(SETTINGS)(ReadCased(SETTINGS)(case | extra))
        assert sample["image"].shape == (3, size, size)
    np.testing.assert_array_equal(sample["label"][0] == 255, np.asarray(PIL.Image.open(case["label"])) == 8)
    logits = torch.zeros(1, 2, 64, 64, requires_grad=True)
    loss = MaskedLoss(InstanceLoss(CrossEntropy(), SETTINGS, 3), has_objects=True)
    loss(logits, sample["label"][None].float()).backward()
    assert torch.equal(logits.grad[0].any(0), sample["label"][0] != 255)
    assert loss(logits, torch.full((1, 1, 64, 64), 255.0)) < 1e-6


@pytest.mark.parametrize("radii", [(8, None), (None, 8)])
def test_fine_tuning_keeps_the_class_channel(tmp_path, radii):
    trained, settings = (replace(SETTINGS, instance_radius=radius) for radius in radii)
    initial, network = (torch.nn.Sequential(torch.nn.Conv2d(3, item.out_channels, 1)) for item in (trained, settings))
    save_weights(tmp_path / "model.pt", initial.state_dict(), WeightsMetadata(trained))
    load_for_fine_tuning(network, tmp_path / "model.pt", settings)
    assert torch.equal(network[0].weight[0], initial[0].weight[0]) and network[0].bias[0] == initial[0].bias[0]


def test_trained_weights_give_the_same_objects_everywhere(run_cli, tmp_path, caplog):
    data, run, overlay = tmp_path / "data", tmp_path / "run", tmp_path / "small.json"
    for seed in range(8):
        case = save_case(data / ("train" if seed < 7 else "test"), f"case{seed}", seed)
    overlay.write_text(json.dumps(SMALL_NETWORK | {"augmentation": {"_target_": "common.engine.AugmentBatch"}}))
    options = ["--image-size", 32, "--epochs", 12, "--batch-size", 4, "--set", "val_interval=12"]
    options += ["--set", "learning_rate=0.03", "--pixel-size", 0.4, "--config", overlay]
    run_cli("train", "evitunet_monuseg", "--data", data, "--output", run, *options)
    settings = read_weights_metadata(run / "models" / "model.pt").settings
    assert (settings.pixel_size, settings.object_diameter) == (0.25, pytest.approx(0.8 * 13.4, abs=0.3))
    assert "record no pixel size" not in caplog.text

    run_cli("predict", run, case["image"], "--output", tmp_path / "out", "--pixel-size", 0.4)
    ids = tifffile.imread(tmp_path / "out" / "case7_instances.tif")
    assert ids.max() == 8
    scores = []
    for index, option in enumerate((["--pixel-size", 0.4], ["--predictions", tmp_path / "out"])):
        run_cli("evaluate", run, "--data", data, "--output", tmp_path / f"scores{index}", *option)
        scores.append(json.loads((tmp_path / f"scores{index}" / "scores.json").read_text())["objects"])
    assert scores[0] == scores[1] and scores[0]["aji"] > 0.7 and scores[0]["f1"] == 1
    assert "Object Dice" in (tmp_path / "scores0" / "report.html").read_text()

    arguments = {"dataset_dir": str(data / "test" / "images"), "output_dir": str(tmp_path / "monai"), "pixel_size": 0.4}
    monai.bundle.run(config_file=str(run / "configs" / "inference.json"), logging_file=False, **arguments)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "monai" / "case7_instances.tif"), ids)
    run_cli("export", run, "--output", tmp_path / "model.onnx")
    assert (Segmenter(tmp_path / "model.onnx").segment_instances(case["image"], 0.4) == ids).mean() > 0.999


@pytest.mark.parametrize(
    ("options", "expected"),
    [(["--labels", "a,b,c,d,e,f,g,h"], (0.25, None)), (["--config", "paper"], (None, None)), ([], (0.25, 8))],
)
def test_recipes_choose_objects_and_state_the_assumed_pixel_size(run_cli, tmp_path, caplog, options, expected):
    for seed in range(4):
        save_case(tmp_path / "data", f"case{seed}", seed)
    (tmp_path / "small.json").write_text(json.dumps(SMALL_NETWORK))
    options = [*options, "--image-size", 32, "--epochs", 1, "--batch-size", 2, "--config", tmp_path / "small.json"]
    run_cli("train", "evitunet_monuseg", "--data", tmp_path / "data", "--output", tmp_path / "run", *options)
    settings = read_weights_metadata(tmp_path / "run" / "models" / "model.pt").settings
    assert (settings.pixel_size, settings.instance_radius) == expected
    assert ("Assuming 0.25 µm, which the weights will record" in caplog.text) == (expected[0] is not None)
