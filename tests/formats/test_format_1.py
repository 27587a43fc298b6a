"""What release fd6961b stored opens in this version. The files in format_1/ are never edited or regenerated.

That release wrote them: `skin_run` by SKIN_OPTIONS, stopped after its first checkpoint, the other two runs by
SEEDED_OPTIONS, and each `*_masks` directory by `predict`.
"""

import csv
import json
import shutil
import zipfile
from pathlib import Path
from runpy import run_path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from edgeseg import Segmenter
from edgeseg.cli.main import main
from edgeseg.networks import EViTUNet

SKIN_OPTIONS = "--image-size 32 --batch-size 1 --epochs 3 --set val_interval=1 --set learning_rate=0.02"
SEEDED_OPTIONS = "--variant s0 --pretrained false --image-size 64 --batch-size 8 --epochs 1"
DATASETS = {"skin": "images", "ct": "volumes", "tiled": "images"}
create_seeded_state = run_path(str(Path(__file__).with_name("seeded.py")))["create_seeded_state"]


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "study"))


@pytest.fixture(params=DATASETS)
def model(request):
    """The name of a stored run, with its weights present."""
    if channels := {"ct": (1, 9), "tiled": (3, 1)}.get(request.param):
        torch.save(create_seeded_state(EViTUNet(*channels, "s0", 64)), f"{request.param}_run/models/model.pt")
    return request.param


def run_command(command):
    assert main(command.split()) == 0


def run_config(path, **options):
    monai.bundle.run(config_file=path, logging_file=False, **options)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_mask(path):
    return np.asarray(nib.load(path).dataobj if path.suffix == ".gz" else Image.open(path))


def assert_released_masks(directory, model):
    """The seeded EViT-UNets have many near ties, which bfloat16 moves on processors that have it."""
    paths = list(Path(f"{model}_masks").glob("*_seg.*"))
    assert paths
    for path in paths:
        expected = read_mask(path)
        assert len(np.unique(expected)) > 1
        assert np.mean(read_mask(Path(directory, path.name)) == expected) > (0.998 if model == "skin" else 0.98)


def test_predict(model):
    run_command(f"predict {model}_run {DATASETS[model]}/test/images --output out")
    assert_released_masks("out", model)


def test_inference_config(model):
    run_config(f"{model}_run/configs/inference.json", dataset_dir=f"{DATASETS[model]}/test/images", output_dir="out")
    assert_released_masks("out", model)


def test_weights_run_in_the_current_bundle(model):
    bundle = read_json(f"{model}_run/configs/metadata.json")["name"]
    run_command(f"predict {bundle} {DATASETS[model]}/test/images --weights {model}_run/models/model.pt --output out")
    assert_released_masks("out", model)


def test_weights_without_their_metadata_file():
    Path("skin_run/models/model.json").unlink()
    run_command("predict skin_run images/test/images --output out")
    assert_released_masks("out", "skin")


def test_onnx_file():
    run_command("predict skin.onnx images/test/images --output out")
    assert_released_masks("out", "skin")


def test_evaluate():
    run_command("evaluate skin_run --data images --output out")
    assert read_json("out/scores.json")["dice"] == pytest.approx(read_json("skin_scores.json")["dice"], abs=0.002)


def test_evaluate_config(model):
    run_config(f"{model}_run/configs/evaluate.json", dataset_dir=DATASETS[model], output_dir="out")
    run_command(f"evaluate {model}_run --data {DATASETS[model]} --predictions {model}_masks --output released")
    found, expected = read_json("out/scores.json"), read_json("released/scores.json")
    assert found["cases"] == len(read_json(f"{model}_run/models/model.json")["split"]["test"])
    assert found["dice"] == pytest.approx(expected["dice"], abs=0.01)


def test_pack(model):
    run_command(f"pack {model}_run --output packed")
    [archive] = Path("packed").glob("*.zip")
    with zipfile.ZipFile(archive) as packed:
        packed.extractall("unpacked")
    run_command(f"predict unpacked/{model}_run {DATASETS[model]}/test/images --output out")
    assert_released_masks("out", model)


@pytest.mark.parametrize("interface", ["edgeseg", "monai"])
def test_resume(interface):
    stored = torch.load("skin_run/eval/checkpoint.pt")
    split = read_json("skin_run/models/model.json")["split"]
    if interface == "edgeseg":
        run_command(f"train mambaulite_isic2018 --data images --output skin_run {SKIN_OPTIONS} --resume")
    else:
        run_config("skin_run/configs/train.json", dataset_dir="images", resume=True)
    resumed = torch.load("skin_run/eval/checkpoint.pt")
    assert (stored["epoch"], resumed["epoch"], resumed["iteration"]) == (1, 3, 3 * stored["iteration"])
    assert resumed["best"]["score"] >= stored["best"]["score"]
    assert not Path("skin_run/eval/checkpoint.previous.pt").exists()
    assert read_json("skin_run/models/model.json")["split"] == split


def test_resume_still_refuses_other_options(capsys):
    command = f"train mambaulite_isic2018 --data images --output skin_run {SKIN_OPTIONS} --resume --image-size 48"
    assert main(command.split()) == 1
    assert "changed: settings" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["ct", "tiled"])
def test_train_config_trains_and_accepts_the_stored_recipe(name):
    """`eval/recipe.json` is the part of the released checkpoint that a resumed run compares."""
    config = f"{name}_run/configs/train.json"
    run_config(config, dataset_dir=DATASETS[name])
    checkpoint = torch.load(f"{name}_run/eval/checkpoint.pt")
    stored = {"format": 1, "recipe": read_json(f"{name}_run/eval/recipe.json")}
    torch.save(checkpoint | stored, f"{name}_run/eval/checkpoint.pt")
    run_config(config, dataset_dir=DATASETS[name], resume=True)
    assert Segmenter(f"{name}_run").settings.image_size == 64


def test_measurements_table_is_extended():
    stored = read_rows("skin_masks/measurements.csv")
    run_command("predict skin_run images/val/images --output skin_masks")
    rows = read_rows("skin_masks/measurements.csv")
    assert len(rows) == len(stored) + 2
    assert [{column: row[column] for column in stored[0]} for row in rows[: len(stored)]] == stored
