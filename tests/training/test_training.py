import json
import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from edgeseg import Segmenter
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.data.phantoms import write_phantoms
from edgeseg.utils.package import BUNDLES_DIRECTORY

SMALL_CT = ["--variant", "s0", "--pretrained", "false", "--image-size", 64, "--epochs", 1, "--batch-size", 16]
SMALL_SKIN = ["--image-size", 32, "--epochs", 1]
FROZEN = ["--epochs", 1, "--batch-size", 16, "--set", "learning_rate=0"]


def weights(run):
    return torch.load(run / "models" / "model.pt")


def test_a_run_records_its_settings_split_and_curves(ct_run):
    record = read_weights_metadata(ct_run / "models" / "model.pt")
    assert (record.settings.variant, record.settings.image_size, record.settings.window) == ("s0", 64, (-200, 300))
    assert {split: len(names) for split, names in record.split.items()} == {"train": 2, "val": 1, "test": 1}
    curves = EventAccumulator(str(ct_run / "eval")).Reload()
    losses = [event.value for event in curves.Scalars("train_loss")]
    assert losses[-1] < 0.7 * losses[0]
    assert curves.Scalars("val_mean_dice")[-1].value > 0.4


def test_own_label_names_and_ids_arrive_as_typed(run_cli, tmp_path):
    labels = {"$1+1": 7, "@é #2": 3}
    data, run = tmp_path / "$d, @a #t", tmp_path / "%r #1"
    write_phantoms(data, "ct", labels, cases=3)
    run_cli(
        "train",
        "evitunet_synapse",
        "--data",
        data,
        "--output",
        run,
        "--labels=$1+1=7,@é #2=3",
        *SMALL_CT,
        "--epochs",
        25,
    )
    assert Segmenter(run).labels == labels
    run_cli("predict", run, data / "test" / "images", "--output", tmp_path / "masks")
    assert set(np.unique(nib.load(next((tmp_path / "masks").glob("*_seg.*"))).dataobj)) == {0, 3, 7}
    run_cli("evaluate", run, "--data", data, "--output", tmp_path / "$scores#")
    assert list(json.loads((tmp_path / "$scores#" / "scores.json").read_text())["labels"]) == list(labels)


def test_one_case_validates_on_itself_and_says_so(run_cli, run_cli_expecting_error, ct_dataset, tmp_path, caplog):
    run_cli("train", "evitunet_synapse", "--data", ct_dataset / "test", "--output", tmp_path / "run", *SMALL_CT)
    assert "uses the training cases" in caplog.text
    assert "no test split" in run_cli_expecting_error(
        "evaluate", tmp_path / "run", "--data", ct_dataset / "test", "--output", tmp_path / "o"
    )


def test_ct_trains_and_predicts_at_512(run_cli, ct_dataset, tmp_path):
    for part in ("images", "labels"):
        scan = nib.load(next((ct_dataset / "test" / part).iterdir()))
        middle = scan.shape[2] // 2
        (tmp_path / "data" / part).mkdir(parents=True)
        nib.save(scan.slicer[:, :, middle : middle + 2], tmp_path / "data" / part / "a.nii")
    options = [*SMALL_CT, "--image-size", 512, "--batch-size", 2, "--set", "validate#handlers#0#batches=1"]
    run_cli("train", "evitunet_synapse", "--data", tmp_path / "data", "--output", tmp_path / "run", *options)
    segmenter = Segmenter(tmp_path / "run")
    assert segmenter.settings.image_size == 512
    assert segmenter(tmp_path / "data" / "images" / "a.nii").shape == (*scan.shape[:2], 2)


def test_fine_tuning_follows_the_record(ct_run, ct_dataset, run_cli, tmp_path):
    start = ct_run / "models" / "model.pt"
    run_cli("train", "evitunet_synapse", "--data", ct_dataset, "--output", tmp_path, "--weights", start, *FROZEN)
    assert read_weights_metadata(tmp_path / "models" / "model.pt") == read_weights_metadata(start)
    assert torch.equal(weights(tmp_path)["head.weight"], weights(ct_run)["head.weight"])


def test_fine_tuning_to_other_labels_and_size(ct_run, ct_dataset, run_cli, tmp_path, caplog):
    options = ["--weights", ct_run / "models" / "model.pt", "--labels", "liver=5,spleen=7", "--image-size", 96]
    run_cli("train", "evitunet_synapse", "--data", ct_dataset, "--output", tmp_path, *options, *FROZEN)
    assert "last layer is new" in caplog.text
    assert "resized from size 64 to 96" in caplog.text
    old, new = weights(ct_run), weights(tmp_path)
    assert new["head.weight"].shape[0] == 3
    assert torch.equal(new["decoder.0.join.weight"], old["decoder.0.join.weight"])
    biases = "stages.3.downsample.attn.attention_biases"
    assert new[biases].shape == (8, 36)
    assert torch.equal(new[biases][:, 0], old[biases][:, 0])


def test_fine_tuning_mambaulite_to_several_labels(skin_run, run_cli, tmp_path):
    write_phantoms(tmp_path / "data", "picture", {"a": 1, "b": 2}, cases=6)
    options = ["--weights", skin_run / "models" / "model.pt", "--labels", "a,b"]
    run_cli("train", "mambaulite_ph2", "--data", tmp_path / "data", "--output", tmp_path / "run", *options, *FROZEN)
    old, new = weights(skin_run), weights(tmp_path / "run")
    assert new["head.merge.weight"].shape[0] == 3
    assert torch.equal(new["stem.project.weight"], old["stem.project.weight"])


def test_imagenet_start_from_a_file(ct_dataset, run_cli, tmp_path):
    state = timm.create_model("efficientformerv2_s0").state_dict()
    torch.save(state, tmp_path / "timm.pth")
    options = [*SMALL_CT, *FROZEN, "--pretrained", tmp_path / "timm.pth"]
    run_cli("train", "evitunet_synapse", "--data", ct_dataset, "--output", tmp_path / "run", *options)
    found = weights(tmp_path / "run")["decoder.3.blocks.0.mlp.fc1.conv.weight"]
    assert torch.equal(found, state["stages.0.blocks.0.mlp.fc1.conv.weight"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--pretrained", "true"], "--pretrained false"),
        (["--pretrained", "missing.pth"], "missing.pth"),
        (["--epoch", "3"], "--epoch"),
        (["--epochs", "0"], "epochs must be"),
        (["--image-size", "100"], "96 or 128"),
        (["--variant", "xl"], "unknown EViT-UNet variant 'xl'"),
        (["--device", "gpu9"], "gpu9"),
        (["--set", "epocs=3"], "did you mean epochs"),
        (["--set", "train#handlrs=[]"], "train#handlrs"),
        (["--set", "trian#x=1"], "trian#x"),
        (["--config", "nothing.json"], "nothing.json"),
        (["--weights", "missing.pt"], "missing.pt"),
        (["--data", "nowhere"], "nowhere"),
        (["--labels", "a,b"], "a=1"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, cause, ct_dataset, run_cli_expecting_error, tmp_path):
    run = tmp_path / "run"
    assert cause in run_cli_expecting_error(
        "train", "evitunet_synapse", "--data", ct_dataset, "--output", run, *SMALL_CT, *options
    )
    assert not run.exists()


def test_empty_data_and_existing_runs_are_refused(skin_run, image_dataset, run_cli_expecting_error, tmp_path):
    assert str(tmp_path) in run_cli_expecting_error(
        "train", "mambaulite_ph2", "--data", tmp_path, "--output", tmp_path / "run"
    )
    assert "--resume" in run_cli_expecting_error(
        "train", "mambaulite_ph2", "--data", image_dataset, "--output", skin_run
    )
    assert "--variant" in run_cli_expecting_error(
        "train", "mambaulite_ph2", "--data", image_dataset, "--output", tmp_path, "--variant", "s0"
    )


def test_stock_monai_pieces_can_be_added(run_cli, image_dataset, tmp_path, capsys):
    noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1.0}
    turn = {"_target_": "RandRotate90d", "keys": ["image", "label"], "prob": 0.5}
    overlay = {
        "+train#preprocessing#transforms": [noise, turn],
        "loss": {"_target_": "DiceFocalLoss", "sigmoid": True},
        "+train#handlers": [{"_target_": "StatsHandler", "tag_name": "stock_loss"}],
        "+validate#handlers": [{"_target_": "StatsHandler", "iteration_log": False}],
    }
    overlay["+train#handlers"][0]["output_transform"] = "$monai.handlers.from_engine(['loss'], first=True)"
    (tmp_path / "mine.json").write_text(json.dumps(overlay))
    for run in "ab":
        options = ["--output", tmp_path / run, "--config", tmp_path / "mine.json", *SMALL_SKIN]
        run_cli("train", "mambaulite_ph2", "--data", image_dataset, *options)
    assert "stock_loss" in capsys.readouterr().out
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert "DiceFocalLoss" in (tmp_path / "a" / "configs" / "train.json").read_text()


def test_monai_bundle_writes_the_bundles_weights_and_keeps_the_old(skin_run, image_dataset, copy_bundle_to_tmp):
    bundle = copy_bundle_to_tmp("mambaulite_ph2")
    shutil.copytree(skin_run / "models", bundle / "models")
    options = {"dataset_dir": str(image_dataset), "image_size": 32, "epochs": 1, "pretrained": "false"}
    monai.bundle.run("training", config_file=str(bundle / "configs" / "train.json"), logging_file=False, **options)
    assert Segmenter(bundle).settings.image_size == 32
    kept = bundle / "models" / "previous" / "1" / "model.pt"
    assert kept.read_bytes() == (skin_run / "models" / "model.pt").read_bytes()
    assert Segmenter(bundle, kept).settings.image_size == 48


def test_without_data_the_bundle_trains_on_phantoms_under_runs(run_python, tmp_path):
    bundle = BUNDLES_DIRECTORY / "evitunet_synapse"
    before = sorted(bundle.rglob("*"))
    config = ["--config_file", bundle / "configs" / "train.json", "--epochs", 1]
    assert "phantoms" in run_python("-m", "monai.bundle", "run", "training", *config, cwd=tmp_path).stdout
    [run] = (tmp_path / "runs").iterdir()
    assert Segmenter(run).settings.variant == "s0"
    assert sorted(bundle.rglob("*")) == before


def test_monai_bundle_ends_on_the_cause(run_python):
    config = BUNDLES_DIRECTORY / "mambaulite_ph2" / "configs" / "inference.json"
    result = run_python("-m", "monai.bundle", "run", "--config_file", config, "--dataset_dri", "x", check=False)
    assert result.returncode != 0
    assert result.stdout.splitlines()[-1] == "error: unknown option dataset_dri: did you mean dataset_dir?"
