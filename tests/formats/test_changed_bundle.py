"""A format 1 checkpoint resumes through the current bundle's config, which differs from the one that it stores."""

import shutil
from pathlib import Path

import monai.bundle
import pytest
import torch

from edgeseg.bundle.paths import find_bundle
from edgeseg.errors import find_root_cause

OPTIONS = {"image_size": 32, "batch_size": 1, "epochs": 3, "val_interval": 1, "learning_rate": 0.02}


def test_resume_through_the_current_config(tmp_path, monkeypatch):
    def resume(**changes):
        config = str(find_bundle("mambaulite_isic2018") / "configs" / "train.json")
        paths = {"dataset_dir": "images", "run_dir": "skin_run"}
        monai.bundle.run(config_file=config, logging_file=False, resume=True, **paths, **OPTIONS | changes)

    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "study"))
    with pytest.raises(RuntimeError) as error:
        resume(**{"augmentation#rotation": 5})
    assert "changed: augmentation;" in str(find_root_cause(error.value))
    resume()
    assert torch.load("skin_run/eval/checkpoint.pt")["epoch"] == 3
