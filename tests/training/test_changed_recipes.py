"""What a researcher changes either follows the weights or is refused."""

import json
import shutil

import monai.bundle
import numpy as np
import pytest
import torch
from PIL import Image

from edgeseg import InputError, Segmenter
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.network import build_network
from edgeseg.data.phantoms import write_phantoms
from edgeseg.errors import find_root_cause

TINY = ["--config", "unet", "--set", "network_def#features=[4,4,4,4,4,4]", "--image-size", 32, "--batch-size", 4]


@pytest.fixture
def train(run_cli, image_dataset, tmp_path):
    def run(name, *options, overlay=None, data=image_dataset, command=run_cli):
        (tmp_path / "overlay.json").write_text(json.dumps(overlay or {}))
        arguments = ["--data", data, "--output", tmp_path / name, *TINY, "--config", tmp_path / "overlay.json"]
        return command("train", "mambaulite_ph2", *arguments, "--epochs", 1, *options) or tmp_path / name

    return run


def scores(run_cli, run, data, *options):
    run_cli("evaluate", run, "--data", data, "--output", run / "scores", "--overwrite", *options)
    return json.loads((run / "scores" / "scores.json").read_text()) | {"provenance": None}


def split_of(run):
    return read_weights_metadata(run / "models" / "model.pt").split


def test_validation_sees_new_weights_without_batch_norm(train):
    run = train("run", "--epochs", 6, "--set", "network_def#norm=instance")
    assert torch.load(run / "eval" / "checkpoint.pt")["best"]["epoch"] > 1


def test_a_fixed_intensity_transform_follows_the_weights(train, run_cli, image_dataset):
    shift = {"_target_": "ShiftIntensityd", "keys": "image", "offset": 5.0}
    run = train(
        "run", "--epochs", 15, "--set", "learning_rate=0.02", overlay={"+train#preprocessing#transforms": [shift]}
    )
    assert Segmenter(run).settings.input_transforms == [shift]
    found = scores(run_cli, run, image_dataset)
    assert found["dice"] > 0.6
    loaded, inputs = monai.bundle.load(run.name, bundle_dir=run.parent, device="cpu").eval(), torch.rand(1, 3, 32, 32)
    plain = build_network(run, Segmenter(run).settings).eval()
    plain.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(loaded(inputs), plain(inputs + 5))
    run_cli("predict", run, image_dataset / "test" / "images", "--output", run / "masks")
    assert scores(run_cli, run, image_dataset, "--predictions", run / "masks") == found


def test_transforms_on_whole_images_are_refused(train, run_cli_expecting_error):
    for step in ({"_target_": "ScaleIntensityd", "keys": "image"}, {"_target_": "RandFlipd", "keys": "image"}):
        overlay = {"train#preprocessing#transforms#0": {"_target_": "Compose", "transforms": [step]}}
        assert "after ToSamplesd" in train("run", overlay=overlay, command=run_cli_expecting_error)


def test_transforms_that_use_torchs_generator_repeat(train):
    noise = {"_target_": "RandLambdad", "keys": "image", "func": "$lambda x: x * torch.rand(())"}
    overlay = {"+train#preprocessing#transforms": [noise]}
    runs = [train(f"run{n}", "--set", f"num_workers={n}", overlay=overlay) for n in (0, 1)]
    torch.testing.assert_close(*(torch.load(run / "models" / "model.pt") for run in runs), rtol=0, atol=0)


def test_network_arguments_follow_the_weights(train, run_cli_expecting_error, image_dataset):
    relu, tanh = train("relu"), train("tanh", overlay={"activation": "tanh", "network_def#act": "@activation"})
    assert Segmenter(tanh)(np.zeros((8, 8), np.uint8)).shape == (8, 8)
    with pytest.raises(InputError, match="tanh"):
        Segmenter(relu, tanh / "models" / "model.pt")
    options = ["--data", image_dataset, "--output", relu / "scores", "--weights", tanh / "models" / "model.pt"]
    assert "tanh" in run_cli_expecting_error("evaluate", relu, *options)


def test_early_stopping(train):
    stop = {"_target_": "EarlyStopHandler", "patience": 1, "score_function": "$lambda _: 0"}
    run = train("run", "--epochs", 9, overlay={"+validate#handlers": [stop]})
    assert torch.load(run / "eval" / "checkpoint.pt")["epoch"] == 2


def test_a_fold_replaces_the_recorded_split(train):
    start = ["--weights", train("start") / "models" / "model.pt"]
    first, second = (split_of(train(f"fold{fold}", *start, "--fold", fold))["val"] for fold in (1, 3))
    assert not set(first) & set(second)


def test_another_dataset_with_the_same_names_keeps_its_own_split(train, run_cli, tmp_path):
    run = train("run")
    write_phantoms(tmp_path / "other", "picture", {"lesion": 1}, cases=24, seed=5)
    for old, new in (("train", "x"), ("test", "train"), ("x", "test")):
        (tmp_path / "other" / old).rename(tmp_path / "other" / new)
    assert scores(run_cli, run, tmp_path / "other")["cases"] == 16


def test_scores_are_never_of_the_wrong_cases(train, run_cli, run_cli_expecting_error, image_dataset, tmp_path):
    run, data = train("run"), shutil.copytree(image_dataset, tmp_path / "data")
    for directory in data.glob("[vt][ae]*/*"):
        for number, path in enumerate(sorted(directory.iterdir())):
            Image.open(path).resize((32, 32), Image.NEAREST).save(directory / f"{number}.png")
            path.unlink()
    run_cli("predict", run, data / "test" / "images", "--output", run / "masks")
    command = ["evaluate", run, "--data", data, "--output", run / "scores"]
    assert "is the mask of" in run_cli_expecting_error(*command, "--split", "val", "--predictions", run / "masks")
    (data / "test" / "labels" / "0.png").unlink()
    assert "0.png" in run_cli_expecting_error(*command)


def test_resuming_keeps_weights_that_are_not_its_own(train):
    run, other = train("run"), (train("other", "--seed", 1) / "models" / "model.pt").read_bytes()
    train("run", "--resume")
    assert not (run / "models" / "previous").exists()
    (run / "models" / "model.pt").write_bytes(other)
    train("run", "--resume")
    assert (run / "models" / "previous" / "1" / "model.pt").read_bytes() == other


def test_a_wrong_size_leaves_no_run(run_cli_expecting_error, image_dataset, tmp_path):
    assert "32 or 48" in run_cli_expecting_error(
        "train", "mambaulite_ph2", "--data", image_dataset, "--output", tmp_path, "--image-size", 40
    )
    assert not list(tmp_path.iterdir())


def test_through_monai(copy_bundle_to_tmp, image_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = copy_bundle_to_tmp("mambaulite_ph2") / "configs"
    options = {"dataset_dir": str(image_dataset), "epochs": 1, "network_def#features": [4] * 6, "logging_file": False}
    files = [str(configs / "train.json"), str(configs / "unet.json")]
    monai.bundle.run(config_file=files, image_size=32, **options)
    assert not (configs.parent / "models").exists()
    weights = "runs/mambaulite_ph2_BasicUNet/models/model.pt"
    monai.bundle.run(config_file=files, image_size=256, weights=weights, run_dir="tuned", **options)
    assert Segmenter("tuned").settings.image_size == 256
    with pytest.raises(RuntimeError) as error:
        monai.bundle.run(config_file=files, run_dir=str(configs), **options)
    assert "not empty" in str(find_root_cause(error.value))


def test_edits_to_inference_json_take_effect(train, copy_bundle_to_tmp, image_dataset, tmp_path):
    run, images = train("run"), image_dataset / "test" / "images"
    with pytest.raises(InputError, match="elsewhere"):
        Segmenter(copy_bundle_to_tmp(run, weights="elsewhere.pt"))
    fill = {"_target_": "Lambdad", "keys": "pred", "func": "$lambda mask: mask * 0 + 1"}
    (tmp_path / "fill.json").write_text(json.dumps({"+postprocessing#transforms": [fill]}))
    files = [str(run / "configs" / "inference.json"), str(tmp_path / "fill.json")]
    monai.bundle.run(config_file=files, logging_file=False, dataset_dir=str(images), output_dir=str(tmp_path / "out"))
    assert [np.asarray(Image.open(path)).min() for path in (tmp_path / "out").glob("*_seg.png")] == [255] * 4
