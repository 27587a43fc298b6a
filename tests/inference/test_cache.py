import numpy as np
import pytest
import torch

from edgeseg import Segmenter
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.weights import save_weights
from edgeseg.inference import loading
from edgeseg.inference.runners.program_runner import ProgramRunner


@pytest.fixture
def image_path(image_dataset):
    return next((image_dataset / "test" / "images").iterdir())


def test_a_later_process_predicts_without_torch(skin_run, image_path, run_python):
    expected = Segmenter(skin_run, device="cpu")(image_path).sum()
    code = "import sys, edgeseg; mask = edgeseg.Segmenter(sys.argv[1], device='cpu')(sys.argv[2])\n"
    code += "print(mask.sum(), 'torch' in sys.modules)"
    assert run_python("-c", code, skin_run, image_path).stdout.split() == [str(expected), "False"]


def test_new_weights_are_noticed(skin_run, copy_bundle_to_tmp, image_path):
    run = copy_bundle_to_tmp(skin_run)
    before, weights = Segmenter(run)(image_path), run / "models" / "model.pt"
    state = torch.load(weights)
    save_weights(
        weights, state | {key: -state[key] for key in state if "head.merge" in key}, read_weights_metadata(weights)
    )
    assert np.array_equal(Segmenter(run)(image_path), 1 - before)


def test_new_code_is_noticed(skin_run, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / "networks").mkdir()
    weights, entries = skin_run / "models" / "model.pt", set()
    for code in ("a = 1", "a = 2"):
        (tmp_path / "networks" / "net.py").write_text(code)
        entries.add(loading.get_program_cache_path(skin_run, weights, read_weights_metadata(weights).settings))
    assert len(entries) == 2


def test_a_damaged_or_unwritable_cache_changes_nothing(skin_run, image_path, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESEG_CACHE", str(tmp_path))
    expected = Segmenter(skin_run, device="cpu")(image_path)
    [entry] = tmp_path.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:5000])
    assert np.array_equal(Segmenter(skin_run, device="cpu")(image_path), expected)
    monkeypatch.setenv("EDGESEG_CACHE", str(entry))  # a file, where no directory can be made
    assert np.array_equal(Segmenter(skin_run, device="cpu")(image_path), expected)


def test_a_changed_network_runs_as_it_is(skin_run):
    class Negated(torch.nn.Sequential):
        def forward(self, x):
            return -super().forward(x)

    settings, cpu = read_weights_metadata(skin_run / "models" / "model.pt").settings, torch.device("cpu")
    network, images = loading.build_network(skin_run, settings), np.full((1, 48, 48, 3), 99, np.uint8)
    fast = loading.create_runner(network, settings, cpu)
    network.head = Negated(network.head)
    assert isinstance(fast, ProgramRunner)
    np.testing.assert_allclose(
        loading.create_runner(network, settings, cpu).compute_logits(images), -fast.compute_logits(images), atol=1e-3
    )
