import json
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch

from edgeseg import Segmenter

ROOT = Path(__file__).parents[1]
QUICK = ["--image-size", 32, "--epochs", 1, "--set", "validate#handlers#0#batches=1"]


def test_the_how_to_swaps_a_block(run_cli, image_dataset, tmp_path, monkeypatch):
    how_to = (ROOT / "docs" / "compare.md").read_text().partition("## Swap a block")[2]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "bundles" / "mambaulite_isic2018", "mine")
    Path("mine/scripts").mkdir()
    Path("mine/scripts/plain.py").write_text(re.search(r"```python\n(.*?)```", how_to, re.S)[1])
    for line in re.findall(r"^edgeseg (.*)", how_to, re.M):
        run_cli(
            *[image_dataset if word == "DATA" else word for word in line.split()], *QUICK * line.startswith("train")
        )
    shutil.rmtree("mine")
    assert "bottleneck.weight" in torch.load("runs/plain/models/model.pt")
    assert Segmenter("runs/plain").settings.network == "PlainBottleneck"
    paper, plain = (json.loads(Path(f"scores/{name}/scores.json").read_text()) for name in ("paper", "plain"))
    assert paper["cases"] == plain["cases"] == 4


@pytest.mark.parametrize(
    ("overlay", "narrow", "network"),
    [("unet", "features=[4,4,4,4,4,4]", "BasicUNet"), ("attention_unet", "channels=[4,4,4,4,4]", "AttentionUnet")],
)
def test_baselines_train_and_predict(overlay, narrow, network, run_cli, ct_dataset, tmp_path):
    options = ["--config", overlay, "--set", f"network_def#{narrow}", *QUICK]
    run_cli("train", "evitunet_synapse", "--data", ct_dataset, "--output", tmp_path, *options)
    segmenter = Segmenter(tmp_path)
    assert (segmenter.settings.network, segmenter.settings.variant) == (network, None)
    assert segmenter(next((ct_dataset / "test" / "images").iterdir())).ndim == 3


def test_all_folds_in_one_command(run_cli, image_dataset, tmp_path):
    run_cli("train", "mambaulite_ph2", "--data", image_dataset, "--output", tmp_path, "--fold", "all", *QUICK)
    runs = sorted(tmp_path.glob("fold?"))
    validated = [name for run in runs for name in json.loads((run / "models/model.json").read_text())["split"]["val"]]
    assert len(validated) == len(set(validated)) == 20
    dice = [json.loads((run / "eval/test/scores.json").read_text())["dice"] for run in runs]
    summary = json.loads((tmp_path / "folds.json").read_text())
    assert summary["dice"] == {"mean": statistics.mean(dice), "deviation": statistics.stdev(dice), "folds": dice}
