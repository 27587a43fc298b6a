"""A run survives kills, full disks and bad steps, and spreads over processes."""

import json
import shutil
import sys
from pathlib import Path

import monai.bundle
import pytest
import torch
from filelock import FileLock

from edgeseg import Segmenter
from edgeseg.bundle.config import read_config
from edgeseg.utils.package import BUNDLES_DIRECTORY

OPTIONS = ["--image-size", "32", "--epochs", "6", "--set", "validate#handlers#0#batches=1"]


def stop_at(epoch):
    """A config handler that fails as that epoch starts."""
    fail = f"lambda e: 1 / (e.state.epoch - {epoch} or int(os.environ.get('GO_ON', 0)))"
    return {
        "_target_": "types.SimpleNamespace",
        "attach": f"$lambda t: t.on(monai.engines.workflow.Events.EPOCH_STARTED)({fail})",
    }


def assert_same_weights(run, other):
    for file, part in (
        ("models/model.pt", lambda state: state),
        ("eval/checkpoint.pt", lambda state: state["network"]),
    ):
        torch.testing.assert_close(part(torch.load(run / file)), part(torch.load(other / file)), rtol=0, atol=0)


# Forks before anything has computed, so that each attempt need not import MONAI again. Each is killed a random moment
# after a random number of steps, so that a slow machine gets as far as a fast one. The last runs to the end.
KILLER = """
import os, random, signal, sys, threading
import edgeseg.workflows.launcher, edgeseg.workflows.training, edgeseg.training.checkpoint, monai.handlers
from edgeseg.cli.main import main
from monai.engines import SupervisedTrainer

def attempt(run, steps=None, delay=None):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    train = SupervisedTrainer.run
    def doomed(trainer):
        def arm():
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        trainer.on(monai.engines.workflow.Events.ITERATION_COMPLETED(once=trainer.state.iteration + steps))(arm)
        train(trainer)
    if delay is not None:
        SupervisedTrainer.run = doomed
    os._exit(main([*sys.argv[1:], "--output", run, "--resume"]))

assert attempt("whole") == 0
random.seed(0)
ends = [attempt("killed", random.randint(1, 8), random.uniform(0, 0.1)) for _ in range(10)]
print("kills", ends.count(signal.SIGKILL))
assert attempt("killed") == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ten_kills_end_in_the_same_weights(image_dataset, run_python, tmp_path):
    command = ["train", "mambaulite_ph2", "--data", image_dataset, *OPTIONS, "--epochs", 60, "--set", "val_interval=3"]
    output = run_python("-c", KILLER, *command, cwd=tmp_path).stdout
    assert "kills 10" in output
    assert "Resuming after epoch" in output
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")
    assert not list((tmp_path / "killed").rglob(".draft*"))


@pytest.mark.parametrize(
    "recipe",
    [
        "mambaulite_ph2 --config paper",
        "mambaulite_isic2017 --config teacher",
        "evitunet_glas --variant s2 --pretrained false",
    ],
)
def test_resuming_is_exact(recipe, image_dataset, teacher_run, run_cli, run_cli_expecting_error, tmp_path, monkeypatch):
    (tmp_path / "stop.json").write_text(json.dumps({"+train#handlers": [stop_at(2)]}))
    bundle, *options = recipe.split()
    options += ["--set", f"teacher={teacher_run}"] if "teacher" in recipe else []
    command = ["train", bundle, "--data", image_dataset, *OPTIONS, *options, "--config", tmp_path / "stop.json"]
    command += ["--image-size", 64, "--epochs", 2, "--batch-size", 16]
    assert "division by zero" in run_cli_expecting_error(*command, "--output", tmp_path / "broken")
    monkeypatch.setenv("GO_ON", "1")
    run_cli(*command, "--output", tmp_path / "whole")
    if "paper" in recipe:
        config = str(tmp_path / "broken" / "configs" / "train.json")
        monai.bundle.run(config_file=config, logging_file=False, resume="true")
    else:
        run_cli(*command, "--output", tmp_path / "broken", "--resume")
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


def test_a_run_keeps_its_recipe_when_the_bundle_gets_a_new_one(
    copy_bundle_to_tmp, image_dataset, run_cli, run_cli_expecting_error, tmp_path, monkeypatch
):
    bundle = copy_bundle_to_tmp("mambaulite_ph2")
    (tmp_path / "stop.json").write_text(json.dumps({"+train#handlers": [stop_at(2)]}))
    command = ["train", bundle, "--data", image_dataset, *OPTIONS, "--epochs", 2, "--config", tmp_path / "stop.json"]
    assert "division by zero" in run_cli_expecting_error(*command, "--output", tmp_path / "broken")
    monkeypatch.setenv("GO_ON", "1")
    run_cli(*command, "--output", tmp_path / "whole")
    for name in ("train.json", "metadata.json"):
        newer = read_config(BUNDLES_DIRECTORY / "mambaulite_isic2017", name)
        (bundle / "configs" / name).write_text(json.dumps(newer | {"name": bundle.name} if "name" in newer else newer))
    assert "changed: seed" in run_cli_expecting_error(
        *command, "--output", tmp_path / "broken", "--resume", "--seed", 1
    )
    run_cli(*command, "--output", tmp_path / "broken", "--resume")
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.fixture
def command(image_dataset, tmp_path):
    data = shutil.copytree(image_dataset, tmp_path / "data")
    return ["train", "mambaulite_ph2", "--data", data, "--output", tmp_path / "run", *OPTIONS, "--epochs", 2]


def test_resuming_with_other_settings_or_data_is_refused(command, run_cli, run_cli_expecting_error, tmp_path):
    run_cli(*command)
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("[cm]*/*")}
    assert "seed" in run_cli_expecting_error(*command, "--resume", "--seed", 1)
    run_cli(*command, "--resume")
    first, second, *_ = sorted((tmp_path / "data" / "train" / "labels").iterdir())
    shutil.copy(first, second)
    assert "changed: data" in run_cli_expecting_error(*command, "--resume")
    assert {path: path.read_bytes() for path in before} == before


def test_a_second_process_is_refused(command, run_cli_expecting_error, tmp_path):
    (tmp_path / "run" / "eval").mkdir(parents=True)
    with FileLock(tmp_path / "run" / "eval" / ".lock"):
        assert "another process" in run_cli_expecting_error(*command, "--resume")


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights(command, run_cli_expecting_error, tmp_path):
    loss = "$lambda logits, _, steps=iter([1, 1, torch.nan]): logits.mean() * next(steps)"
    assert "loss became nan in epoch 2" in run_cli_expecting_error(*command, "--set", f"loss={loss}")
    assert torch.load(tmp_path / "run" / "eval" / "checkpoint.pt")["epoch"] == 1
    assert Segmenter(tmp_path / "run").settings.image_size == 32


def test_a_full_disk_keeps_the_last_good_checkpoint(command, run_cli, run_cli_expecting_error, tmp_path, monkeypatch):
    write, checkpoint = Path.write_bytes, tmp_path / "run" / "eval" / "checkpoint.pt"

    def write_until_full(path, data):
        if path.name.endswith("checkpoint.pt") and checkpoint.exists():
            write(path, data[:100])
            raise OSError(28, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert "No space left" in run_cli_expecting_error(*command)
    assert torch.load(checkpoint)["epoch"] == 1
    run_cli(*command, "--resume")
    assert torch.load(checkpoint)["epoch"] == 2


@pytest.mark.parametrize("validation_cases", [1, 3])
def test_two_processes_train_one_network(validation_cases, image_dataset, run_python, run_cli, tmp_path):
    data = shutil.copytree(image_dataset, tmp_path / "data")
    for part in ("images", "labels"):
        for path in sorted((data / "val" / part).iterdir())[validation_cases:]:
            path.unlink()
    saved = "(@network.state_dict(), @validate#key_metric#val_mean_dice.case_count)"
    probe = {"finalize": [f"$torch.save({saved}, 'rank' + os.environ['RANK'])"], "val_interval": 2, "device": "cpu"}
    (tmp_path / "probe.json").write_text(json.dumps(probe))
    configs = BUNDLES_DIRECTORY / "mambaulite_ph2" / "configs"
    files = [str(path) for path in (configs / "train.json", configs / "multi_gpu_train.json", tmp_path / "probe.json")]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "-m", "monai.bundle", "run", "--config_file", str(files)]
    options = ["--dataset_dir", data, "--run_dir", "run", "--image_size", 32, "--epochs", 6, "--batch_size", 2]
    output = run_python(
        *launch, *options, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    )
    (first, first_cases), (second, second_cases) = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first_cases + second_cases == validation_cases
    assert output.stdout.count("The best weights") == 1
    assert Segmenter(tmp_path / "run").settings.image_size == 32
