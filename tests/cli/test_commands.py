import json
import re
import shutil

import pytest

from edgeseg import __version__
from edgeseg.cli.commands import COMMANDS
from edgeseg.cli.main import build_parser, main
from edgeseg.utils.package import BUNDLES_DIRECTORY


def test_help_imports_nothing_heavy(run_python):
    output = run_python("-X", "importtime", "-m", "edgeseg", "--help").stdout
    assert "import-weights" in output
    assert not re.search(r"\| +(numpy|torch|monai)$", output, re.M)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"edgeseg {__version__}\n"


def test_every_command_has_a_function_and_every_argument_has_help():
    parser = build_parser()
    [subparsers] = [action.choices for action in parser._actions if action.dest == "command"]
    assert list(subparsers) == list(COMMANDS)
    for command in (parser, *subparsers.values()):
        assert command.description and command.format_help()
        assert [action.dest for action in command._actions if not action.help] == []


def test_a_negative_window_is_a_value():
    arguments = ["train", "any", "--data", "data", "--output", "run", "--window", "-125,275"]
    assert build_parser().parse_args(arguments).window == "-125,275"


@pytest.mark.parametrize(("options", "expected"), [([], None), (["--token", "abc"], "abc"), (["--no-token"], "")])
def test_label_passes_its_token(options, expected, run_cli, monkeypatch, tmp_path):
    tokens = []
    monkeypatch.setattr("edgeseg.monai_label.server.start_server", lambda *_, token: tokens.append(token))
    run_cli("label", "mambaulite_isic2017", "--studies", tmp_path, "--app", tmp_path, *options)
    assert tokens == [expected]


def test_an_empty_token_does_not_disable_authentication(run_cli_expecting_error, tmp_path):
    assert "empty" in run_cli_expecting_error("label", "any", "--studies", tmp_path, "--app", tmp_path, "--token", "")


@pytest.mark.parametrize("blocked", [[], ["torch", "monai", "numba"]])
def test_list_describes_each_bundle_without_torch(blocked, run_python):
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from edgeseg.cli.main import main; "
    output = run_python("-c", code + "assert main(['list']) == 0 and not sys.modules.get('torch')").stdout
    entries = {entry.partition(":")[0]: entry for entry in output.split("\n\n")}
    assert list(entries) == sorted(path.parent.name for path in BUNDLES_DIRECTORY.glob("*/configs"))
    assert "aorta=1, gallbladder=2" in entries["evitunet_synapse"]
    assert re.search(r"weights: +none\n +overlays: attention_unet, .*paper", entries["mambaulite_ph2"])
    metadata = json.loads((BUNDLES_DIRECTORY / "mambaulite_isic2017/configs/metadata.json").read_bytes())
    assert f"included\n  terms:    {metadata['weights_license']}\n" in entries["mambaulite_isic2017"]


def test_check_reports_every_problem_and_training_refuses_them(
    image_dataset, run_cli, run_cli_expecting_error, capsys, tmp_path
):
    data = shutil.copytree(image_dataset, tmp_path / "data")
    run_cli("check", "mambaulite_ph2", "--data", data)
    assert re.search(r"Cases +16 +4 +4", capsys.readouterr().out)
    unlabelled, empty, *_ = sorted((data / "train" / "labels").iterdir())
    unlabelled.unlink()
    empty.write_bytes(b"")
    assert "2 problem(s)" in run_cli_expecting_error("check", "mambaulite_ph2", "--data", data)
    assert empty.name in run_cli_expecting_error(
        "train", "mambaulite_ph2", "--data", data, "--output", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_predict_refuses_missing_inputs_and_weights(ct_dataset, run_cli_expecting_error, tmp_path):
    output = ["--output", tmp_path / "out"]
    assert "evitunet_synapse" in run_cli_expecting_error("predict", "evitunet_synaps", tmp_path, *output)
    assert "mambaulite_isic2017" in run_cli_expecting_error("predict", "mambaulite_ph2", tmp_path, *output)
    assert "nothing.jpg" in run_cli_expecting_error("predict", "mambaulite_isic2017", "nothing.jpg", *output)
    assert "CT bundle" in run_cli_expecting_error(
        "predict", "mambaulite_isic2017", ct_dataset / "test" / "images", *output
    )
    assert not (tmp_path / "out").exists()


def test_benchmark_reports_size_and_speed(skin_run, run_cli, capsys):
    run_cli("benchmark", skin_run)
    output = capsys.readouterr().out
    assert "398,776" in output
    assert float(re.search(r"GMac +([\d.]+)", output)[1]) == 0.05  # 1.4 at 256, and this run is at 48
    for name in ("Latency", "Throughput", "Peak memory"):
        assert float(re.search(rf"{name} +([\d.]+)", output)[1]) > 0
