"""MONAI's `run` and the commands other than `predict` replace only their own outputs of the same input."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import monai.bundle
import pytest
import torch

from edgeseg.errors import find_root_cause
from edgeseg.evaluation.inferer import SegmentInferer
from edgeseg.utils.atomic import write_json, write_text
from edgeseg.utils.manifest import guard_outputs
from edgeseg.utils.package import BUNDLES_DIRECTORY
from edgeseg.workflows import cross_validation
from tests.cli.mock_segmenter import read_rows, save_image, snapshot_files

SHIPPED = BUNDLES_DIRECTORY / "mambaulite_isic2017"
OUT = Path("out")


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats/format_1", tmp_path / "study"))


@pytest.fixture
def run_refused(run_cli_expecting_error):
    def run(*arguments):
        files = snapshot_files(OUT)
        message = run_cli_expecting_error(*arguments)
        assert "--overwrite" in message
        assert snapshot_files(OUT) == files
        return message

    return run


def run_inference(bundle="skin_run", **options):
    """Returns the error message, if any."""
    options = {"dataset_dir": "images/test/images", "output_dir": "out", "logging_file": False} | options
    try:
        monai.bundle.run(config_file=f"{bundle}/configs/inference.json", **options)
    except Exception as error:
        return str(find_root_cause(error))


@pytest.mark.parametrize("bundle", ["skin_run", SHIPPED])
def test_inference_config(bundle):
    foreign = save_image(OUT / "phantom_011_seg.png")
    files = snapshot_files(OUT)
    for overwrite in ({}, {"overwrite": "false"}):
        assert str(foreign) in run_inference(bundle, **overwrite)
    assert snapshot_files(OUT) == files
    assert run_inference(bundle, overwrite="true") is None
    files = snapshot_files(OUT)
    assert run_inference(bundle) is None
    assert snapshot_files(OUT) == files
    foreign.unlink()
    assert run_inference(bundle) is None
    assert foreign.read_bytes() == files[foreign][1]
    save_image(Path("images/test/images/phantom_010.png"))
    assert "another input" in run_inference(bundle)


def test_inference_config_updates_the_rows_of_replaced_masks(segmenter, run_cli):
    segmenter.threshold = 255
    run_cli("predict", "any", "images/test/images/phantom_010.png", "--output", OUT)
    assert run_inference() is None
    [row] = read_rows(OUT)
    assert int(row["area_pixels"]) > 0


@pytest.mark.parametrize("failing_call", [1, 2])
def test_inference_config_continues_after_out_of_memory(failing_call, monkeypatch):
    segment, calls = SegmentInferer.__call__, []

    def allocate_too_much(*arguments):
        calls.append(None)
        if len(calls) == failing_call:
            torch.empty(2**60, dtype=torch.uint8)
        return segment(*arguments)

    monkeypatch.setattr(SegmentInferer, "__call__", allocate_too_much)
    assert f"phantom_01{failing_call - 1}.png: out of memory" in run_inference()
    assert [path.name for path in OUT.glob("*.png")] == [f"phantom_01{2 - failing_call}_seg.png"]


def test_masks_of_the_release_need_overwrite_once(run_cli, run_refused):
    stored_rows = read_rows(Path("skin_masks").rename(OUT))
    command = ["predict", "skin_run", "images/test/images", "--output", OUT]
    assert "phantom_010_seg.png" in run_refused(*command)
    run_cli(*command, "--overwrite")
    run_cli(*command)
    assert [row["mask"] for row in read_rows(OUT)] == [row["mask"] for row in stored_rows]


def test_evaluate(run_cli, run_refused, capsys):
    command = ["evaluate", "skin_run", "--data", "images", "--output", OUT]
    run_cli(*command)
    run_cli(*command, "--weights", "skin_run")
    run_cli("compare", OUT, OUT)
    assert "Dice" in capsys.readouterr().out
    for options in (["--split", "val"], ["--weights", SHIPPED.name], ["--predictions", "skin_masks"]):
        assert "another input" in run_refused(*command, *options)
    shutil.copy("images/val/labels/phantom_008.png", "images/test/labels/phantom_010.png")
    assert "another input" in run_refused(*command)
    run_cli(*command, "--overwrite")
    (OUT / "report.html").write_text("annotated")
    assert "report.html has been edited" in run_refused(*command)


def test_pack(run_cli, run_refused):
    command = ["pack", "skin_run", "--output", OUT]
    run_cli(*command)
    run_cli(*command)
    assert "another input" in run_refused(*command, "--weights", SHIPPED.name)
    next(OUT.glob("*.zip")).write_text("edited")
    assert "has been edited" in run_refused(*command)
    run_cli(*command, "--overwrite")


def test_export(run_cli, run_refused, monkeypatch):
    monkeypatch.setattr("edgeseg.export.onnx_export.export_onnx", lambda _, __, output, ___: write_text(output, "onnx"))
    command = ["export", "skin_run", "--output", OUT / "model.onnx"]
    write_text(OUT / "model.onnx", "foreign")
    assert "model.onnx" in run_refused(*command)
    run_cli(*command, "--overwrite")
    run_cli(*command)
    assert "another input" in run_refused(*command, "--weights", SHIPPED.name)


def test_import_weights(run_cli, run_refused, run_cli_expecting_error, monkeypatch):
    def write_weights(source, output):
        for path in (output, output.with_suffix(".json")):
            write_text(path, source.read_text())

    monkeypatch.setattr("edgeseg.export.reference_checkpoint.import_weights", write_weights)
    write_text(Path("a.pth"), "first")
    write_text(OUT / "model.json", "foreign")
    command = ["import-weights", "a.pth", "--output", OUT / "model.pt"]
    assert "model.json" in run_refused(*command)
    run_cli(*command, "--overwrite")
    run_cli(*command)
    write_text(Path("a.pth"), "second")
    assert "another input" in run_refused(*command)
    assert "is an input" in run_cli_expecting_error("import-weights", "a.pth", "--output", "a.pth", "--overwrite")


def test_cross_validation_keeps_foreign_scores_and_refuses_an_edited_summary(monkeypatch):
    scores = {"dice": 0.5, "iou": 0.25}

    def evaluate_run(run_directory, split, output_directory):
        with guard_outputs(output_directory, ["scores.json"], str(run_directory), overwrite=False):
            write_json(output_directory / "scores.json", scores | {"paper_protocol": scores})

    monkeypatch.setattr(cross_validation, "read_weights_metadata", lambda _: SimpleNamespace(split={"test": ["a"]}))
    write_text(OUT / "fold1/eval/test/scores.json", "foreign")
    for _ in range(2):
        cross_validation.cross_validate(OUT, lambda *_: None, evaluate_run)
    assert json.loads((OUT / "folds.json").read_text())["dice"]["folds"] == [0.5] * 5
    assert (OUT / "fold1/eval/test/scores.json").read_text() == "foreign"
    write_text(OUT / "folds.json", "edited")
    with pytest.raises(ValueError, match=r"folds\.json has been edited"):
        cross_validation.cross_validate(OUT, lambda *_: pytest.fail("trained"), evaluate_run)
