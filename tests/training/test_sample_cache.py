"""The disk cache of samples, and the worker processes that read it."""

import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser
from monai.transforms import Compose, Lambdad, RandLambdad
from PIL import Image
from torch.utils.data import DataLoader

from edgeseg.bundle.network import register_bundle_scripts
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.engine import ReadCased, ToSamplesd, TrainingSet
from edgeseg.settings import Settings
from edgeseg.training.pickling import list_script_modules
from edgeseg.training.sample_cache import map_entry

SETTINGS = Settings("picture", "Net", {"lesion": 1}, 32)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESEG_CACHE", str(tmp_path / "cache"))
    for name in list_script_modules():  # another test's scripts would be part of the key
        del sys.modules[name]
    return tmp_path / "cache" / "samples"


@pytest.fixture
def cases(image_dataset, tmp_path):
    return find_dataset(shutil.copytree(image_dataset, tmp_path / "data"), "picture").splits["val"]


def create_dataset(cases, *steps, settings=SETTINGS):
    return TrainingSet(cases, Compose([ReadCased(settings), ToSamplesd(settings), *steps]), settings)


def write_script(directory, offset):
    (directory / "scripts").mkdir(parents=True, exist_ok=True)
    (directory / "scripts" / "shift.py").write_text(f"def add_offset(x):\n    return x + {offset}\n")
    register_bundle_scripts(directory)
    return __import__("scripts.shift").shift.add_offset


def test_the_cache_is_private(cases, cache_directory):
    create_dataset(cases)
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()] == [0o600] * 4


def test_changed_content_or_settings_are_not_served_from_the_cache(cases):
    before, path = create_dataset(cases)[0]["image"], Path(cases[0]["image"])
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    torch.testing.assert_close(create_dataset(cases)[0]["image"], before.flip(2), atol=0.01, rtol=0)
    assert create_dataset(cases, settings=Settings("picture", "Net", {"lesion": 1}, 48))[0]["image"].shape[1] == 48


def test_changed_code_is_not_served_from_the_cache(cases, tmp_path):
    def compute_mean(function):
        return create_dataset(cases, Lambdad("image", function))[0]["image"].mean().item()

    def parse_lambda(offset):
        return ConfigParser({"offset": offset, "f": "$lambda x: x + @offset"}).get_parsed_content("f")

    base = compute_mean(lambda x: x)
    functions = [lambda: lambda x: x + 1, lambda: parse_lambda(2), lambda: parse_lambda(3)]
    functions += [lambda: write_script(tmp_path / "a", 4), lambda: write_script(tmp_path / "b", 5)]
    assert [compute_mean(create()) - base for create in functions] == pytest.approx([1, 2, 3, 4, 5], abs=0.01)


def test_the_size_limit_holds_once_a_dataset_is_released(cases, cache_directory, monkeypatch):
    monkeypatch.setenv("EDGESEG_CACHE_GB", "0.00002")
    dataset = create_dataset(cases)
    other = create_dataset(cases, Lambdad("image", abs))
    assert len(list(cache_directory.iterdir())) == 8
    del dataset, other
    assert 0 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 20_000


def test_an_unwritable_cache_directory_does_not_stop_training(cases, monkeypatch):
    expected = create_dataset(cases)[0]["image"]
    monkeypatch.setenv("EDGESEG_CACHE", cases[0]["image"])  # a file
    assert torch.equal(create_dataset(cases)[0]["image"], expected)


def test_a_cache_that_is_deleted_during_a_run_is_rebuilt(cases, cache_directory):
    dataset = create_dataset(cases)
    expected = dataset[2]["image"]
    map_entry.cache_clear()
    shutil.rmtree(cache_directory)
    assert torch.equal(dataset[2]["image"], expected)


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_workers_give_the_same_samples(start_method, cases, tmp_path):
    config = {"lock": "$__import__('threading').Lock()", "gain": 2, "f": "$lambda x: x * @gain * torch.rand(())"}
    parser = ConfigParser(config)
    parser.get_parsed_content("lock")
    steps = [RandLambdad("image", parser.get_parsed_content("f")), Lambdad("image", write_script(tmp_path, 1))]
    dataset, draws = create_dataset(cases * 100, *steps), [(index, index) for index in range(0, 400, 50)]
    [expected] = DataLoader(dataset, 8, sampler=draws)
    [found] = DataLoader(dataset, 8, sampler=draws, num_workers=1, multiprocessing_context=start_method)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


WITHOUT_DECODING = """
import sys, PIL.Image
from edgeseg.cli.main import main
PIL.Image.Image.load = PIL.Image.open = None
sys.exit(main(sys.argv[1:]))
"""


def test_a_second_run_decodes_nothing(image_dataset, run_cli, run_python, tmp_path):
    step = {"_target_": "Lambdad", "keys": "label", "func": "$lambda x: x * (@seed + 1)"}
    (tmp_path / "overlay.json").write_text(json.dumps({"+train#preprocessing#transforms": [step]}))
    command = ["train", "mambaulite_ph2", "--data", image_dataset, "--image-size", 32, "--epochs", 1]
    command += [
        "--config",
        "unet",
        "--set",
        "network_def#features=[4,4,4,4,4,4]",
        "--config",
        tmp_path / "overlay.json",
    ]
    run_cli(*command, "--output", tmp_path / "first")
    run_python("-c", WITHOUT_DECODING, *command, "--output", tmp_path / "second")
    weights = (torch.load(tmp_path / name / "models" / "model.pt") for name in ("first", "second"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat():
    def read_anonymous_megabytes():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024

    def create_samples(seed):
        return [{"image": torch.full((3, 256, 256), seed), "label": torch.zeros(1, 256, 256)} for _ in range(10)]

    TrainingSet(range(6), Compose([create_samples]), SETTINGS)
    before = read_anonymous_megabytes()
    dataset = TrainingSet(range(60), Compose([create_samples]), SETTINGS)  # 275 MB of samples
    assert [dataset[index]["image"].max() for index in range(0, 600, 10)] == list(range(60))
    assert read_anonymous_megabytes() - before < 100
