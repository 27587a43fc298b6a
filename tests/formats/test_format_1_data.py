"""Format 1 metadata and checkpoints keep their split, although data are now decoded and split differently."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.data.fingerprints import decode_fingerprints
from edgeseg.data.splits import get_split_names
from edgeseg.errors import InputError
from edgeseg.evaluation.cases import Cases, add_fingerprints
from edgeseg.metadata import WeightsMetadata
from edgeseg.training.checkpoint import restore_split

WEIGHTS, CHECKPOINT = Path("skin_run/models/model.pt"), Path("skin_run/eval/checkpoint.pt")
# What release fd6961b stores for the dataset that `write_reinterpreted_dataset` leaves.
RELEASED_DATA_HASH = "8fb16f7eafeb284361cf9ce086205b90bf84bdf6b4042a1c8784017462b5748b"


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    for name in ("skin_run", "images"):
        shutil.copytree(Path(__file__).with_name("format_1") / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def write_reinterpreted_dataset():
    """Add a 10-bit image, a mask whose palette starts with white, and a near-duplicate of a validation image."""
    path = "images/train/images/phantom_000.png"
    Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 4).save(path)
    path = "images/train/labels/phantom_001.png"
    mask = Image.fromarray(np.uint8(np.asarray(Image.open(path)) > 0))
    mask.putpalette([255, 255, 255, 128, 128, 128])
    mask.save(path)
    copy = np.asarray(Image.open("images/val/images/phantom_008.png")) ^ 1
    Image.fromarray(copy).save("images/train/images/phantom_002.png")


@pytest.fixture
def metadata():
    """The metadata of a run that stopped on the reinterpreted dataset."""
    write_reinterpreted_dataset()
    checkpoint = torch.load(CHECKPOINT)
    checkpoint["recipe"]["data"] = RELEASED_DATA_HASH
    torch.save(checkpoint, CHECKPOINT)
    return read_weights_metadata(WEIGHTS)


def test_metadata_gain_fingerprints_and_keep_them_without_names():
    stored = read_weights_metadata(WEIGHTS)
    migrated = add_fingerprints(stored, "images")
    counts = {split: len(decode_fingerprints(text)) for split, text in migrated.fingerprints.items()}
    assert (stored.fingerprints, counts) == ({}, {"train": 8, "val": 2, "test": 2})
    values = migrated.anonymize().to_json()
    assert (values["format"], values["split"], values["digests"]) == (2, {}, "")
    assert WeightsMetadata.from_json(json.dumps(values), WEIGHTS).fingerprints == migrated.fingerprints
    with pytest.raises(InputError, match=r"format 3.*upgrade edgeseg"):
        WeightsMetadata.from_json(json.dumps(values | {"format": 3}), WEIGHTS)


@pytest.mark.parametrize("has_validated", [True, False])
def test_the_checkpoints_split_is_restored(metadata, has_validated):
    assert len(Cases("images", metadata.settings).checked("train")) == 7
    if not has_validated:
        shutil.rmtree(WEIGHTS.parent)
    cases = Cases("images", metadata.settings)
    restore_split(cases, CHECKPOINT, WEIGHTS)
    assert get_split_names(cases.report.splits) == metadata.split


@pytest.mark.parametrize(("part", "name"), [("images", "phantom_004"), ("labels", "phantom_004"), ("*", "new")])
def test_changed_data_are_detected(metadata, part, name):
    for path in Path("images/train").glob(f"{part}/phantom_005.png"):
        Image.open(path).rotate(180).save(path.with_stem(name))
    cases = Cases("images", metadata.settings)
    restore_split(cases, CHECKPOINT, WEIGHTS)
    assert cases.resumed_split is None


def test_the_run_resumes_with_its_split_in_both_formats(metadata, run_cli, run_cli_expecting_error):
    options = "--image-size 32 --batch-size 1 --epochs 3 --set val_interval=1 --set learning_rate=0.02 --resume"
    command = f"train mambaulite_isic2018 --data images --output skin_run {options}".split()
    for _ in range(2):
        run_cli(*command)
        assert (torch.load(CHECKPOINT)["epoch"], read_weights_metadata(WEIGHTS).split) == (3, metadata.split)
    shutil.copy("images/train/labels/phantom_004.png", "images/train/labels/phantom_005.png")
    assert "changed: data" in run_cli_expecting_error(*command)
