import hashlib
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import monai.bundle
import pytest

from edgeseg.evaluation.provenance import build_provenance


@pytest.fixture
def stored_files(tmp_path):
    for name in ("skin_run", "images"):
        shutil.copytree(Path(__file__).parents[1] / "formats" / "format_1" / name, tmp_path / name)
    return tmp_path / "skin_run", tmp_path / "images"


def evaluate_stored_config(run, data, output_directory):
    config = str(run / "configs" / "evaluate.json")
    monai.bundle.run(config_file=config, logging_file=False, dataset_dir=str(data), output_dir=str(output_directory))
    provenance = json.loads((output_directory / "scores.json").read_text())["provenance"]
    return provenance, (output_directory / "report.html").read_text()


def test_a_format_1_config_names_what_it_scored(stored_files, tmp_path):
    run, data = stored_files
    provenance, report = evaluate_stored_config(run, data, tmp_path / "scores")
    expected = {
        "model": "MambaULite",
        "bundle": "mambaulite_isic2018",
        "weights": "model.pt",
        "weights_sha256": hashlib.sha256((run / "models" / "model.pt").read_bytes()).hexdigest(),
        "predictions": None,
        "image_directory": str(data / "test" / "images"),
    }
    assert expected.items() <= provenance.items()
    assert 0 <= (datetime.now(UTC) - datetime.fromisoformat(provenance["date"])).total_seconds() < 600
    assert all(f"<dd>{value}</dd>" in report for value in provenance.values() if value is not None)
    assert "0.9057" not in report


@pytest.mark.parametrize(("splits", "expected"), [(["val", "val"], "val"), (["val", "test"], "all")])
def test_the_cases_give_the_dataset_split_and_excluded_count(splits, expected, tmp_path):
    cases = [
        {"image": str(tmp_path / str(index) / "a.png"), "dataset": "PH2", "split": split, "excluded_count": 3}
        for index, split in enumerate(splits)
    ]
    provenance = build_provenance({}, cases)
    assert [provenance[key] for key in ("dataset", "split", "excluded_count")] == ["PH2", expected, 3]
    assert provenance["image_directory"] == str(tmp_path)
