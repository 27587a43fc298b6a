"""`--config dinov2` trains a teacher, and `--config teacher` a plain MambaU-Lite from it."""

import shutil
from types import SimpleNamespace

import monai.bundle
import pytest
import timm
import torch

from edgeseg import Segmenter
from edgeseg.bundle.config import read_config
from edgeseg.engine import Distil
from edgeseg.networks import MambaULite, ViTSegmenter
from edgeseg.utils.package import BUNDLES_DIRECTORY


def test_the_teacher_starts_from_timms_weights_and_its_early_layers_learn_slowest(tmp_path):
    source, network = timm.create_model("test_vit"), ViTSegmenter(2, "test_vit", 64)
    torch.save(source.state_dict(), tmp_path / "timm.pth")
    network.load_pretrained(tmp_path / "timm.pth")
    torch.testing.assert_close(network.encoder.blocks.state_dict(), source.blocks.state_dict())
    optimizer = torch.optim.AdamW(network.parameter_groups(0.1, layer_decay=0.5, frozen_below=0.3), lr=1)
    rates = {weight: group["lr"] for group in optimizer.param_groups for weight in group["params"]}
    assert set(rates) == {weight for weight in network.parameters() if weight.requires_grad}
    assert network.encoder.blocks[-3].attn.qkv.weight not in rates
    layers = [network.head, network.encoder.blocks[-1].attn.qkv, network.encoder.blocks[-2].attn.qkv]
    assert [rates[layer.weight] for layer in layers] == [1, 0.1, 0.05]
    assert network(torch.rand(1, 3, 48, 32)).shape == (1, 2, 48, 32)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_term_is_least_at_the_teachers_masks_and_the_features_fade(channels):
    torch.manual_seed(0)
    teacher, layer = ViTSegmenter(channels, "test_vit", 64).eval(), torch.nn.Conv2d(64, channels, 1)
    distil, images = Distil(layer, mask_weight=1, feature_weight=2, teacher=teacher), torch.rand(4, 3, 32, 32)
    assert len(distil.state_dict()) == 2
    distil.project = torch.nn.Identity()

    def compute_term(logits, features, iteration=0):
        layer(features)
        output = {"image": images, "pred": logits}
        return distil(SimpleNamespace(output=output, iteration=iteration, max_epochs=2, epoch_length=5)).item()

    logits, features = teacher(images), teacher.encode(images)
    least = compute_term(logits, features)
    assert all(compute_term(logits * factor, features) > least + 0.005 for factor in (0.2, 2))
    mean = features.mean((0, 2, 3), keepdim=True).expand_as(features)
    assert [compute_term(logits, mean, step) - least for step in (0, 5, 10)] == pytest.approx([2, 1, 0], abs=0.05)


@pytest.fixture
def command(image_dataset, teacher_run, tmp_path):
    options = [
        "--data",
        image_dataset,
        "--output",
        tmp_path / "run",
        "--image-size",
        32,
        "--epochs",
        2,
        "--batch-size",
        4,
    ]
    return ["train", "mambaulite_ph2", *options, "--config", "teacher", "--set", f"teacher={teacher_run}"]


def test_the_teacher_alone_teaches_its_masks_and_leaves_no_trace(
    command, run_cli, image_dataset, teacher_run, tmp_path
):
    run_cli(*command, "--epochs", 8, "--set", "val_interval=8", "--set", "loss=$lambda logits, _: logits * 0")
    assert torch.load(tmp_path / "run" / "models" / "model.pt").keys() == MambaULite().state_dict().keys()
    student, teacher = Segmenter(tmp_path / "run"), Segmenter(teacher_run)
    for path in (image_dataset / "test" / "images").iterdir():
        student_mask, teacher_mask = student(path), teacher(path)
        assert (student_mask & teacher_mask).sum() / (student_mask | teacher_mask).sum() > 0.6


def test_a_taught_run_is_a_bundle_that_monai_accepts_without_its_teacher(command, run_cli, tmp_path):
    run_cli(*command, "--epochs", 1)
    config, absent = str(tmp_path / "run" / "configs" / "train.json"), {"teacher": "absent", "dataset_dir": None}
    workflow = monai.bundle.ConfigWorkflow(config, workflow_type="train", logging_file=False, **absent)
    workflow.initialize()
    assert workflow.check_properties() == []
    assert isinstance(workflow.network_def, torch.nn.Module)


def test_a_packed_run_names_no_teacher_and_trains_without(command, run_cli, image_dataset, teacher_run, tmp_path):
    run_cli(*command, "--epochs", 1)
    run_cli("pack", tmp_path / "run", "--output", tmp_path)
    shutil.unpack_archive(next(tmp_path.glob("*.zip")), tmp_path / "packed")
    assert read_config(tmp_path / "packed" / "run", "train.json")["teacher"] is None
    run_cli("train", tmp_path / "packed" / "run", "--data", image_dataset, "--output", tmp_path / "again")
    assert Segmenter(tmp_path / "again").settings.image_size == 32


def test_a_teacher_that_has_learned_held_out_cases_is_refused(
    command, run_cli_expecting_error, run_cli, image_dataset, tmp_path
):
    assert "which would inflate its scores" in run_cli_expecting_error(*command, "--fold", 0)
    others = shutil.copytree(image_dataset, tmp_path / "others")  # other files, whose images are excluded instead
    for path in others.glob("*/images/*"):
        path.write_bytes(path.read_bytes() + b"\0")
    run_cli(*command, "--fold", 0, "--data", others, "--epochs", 1)
    assert Segmenter(tmp_path / "run").labels == {"lesion": 1}


def test_a_teacher_that_is_missing_or_unfit_says_what_to_do(command, run_cli_expecting_error):
    assert "--set teacher=RUN" in run_cli_expecting_error(*command, "--set", "teacher=absent")
    assert "cannot teach" in run_cli_expecting_error(
        *command, "--set", f"teacher={BUNDLES_DIRECTORY / 'mambaulite_isic2017'}"
    )
    assert "has the labels ['lesion'], not ['mole']" in run_cli_expecting_error(*command, "--labels", "mole")


@pytest.mark.parametrize("overlay", ["teacher.json", "dinov2.json"])
def test_every_skin_bundle_has_the_same_overlays(overlay):
    first, *others = (read_config(bundle, overlay) for bundle in BUNDLES_DIRECTORY.glob("mambaulite_*"))
    assert others == [first, first]
