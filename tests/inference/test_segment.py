import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from edgeseg import InputError, Segmenter
from edgeseg.acceleration.evitunet_inference import fuse_batch_norms, prepack_convolutions
from edgeseg.bundle.network import build_network
from edgeseg.bundle.weights import load_weights
from edgeseg.inference.runners.base import Runner
from edgeseg.inference.runners.ensemble import EnsembleRunner
from edgeseg.inference.runners.torch_runner import TorchRunner
from edgeseg.inference.segmentation import segment_image
from edgeseg.inference.tensor_operations import resize_and_argmax, resize_logits
from edgeseg.io.images import RgbImage, Volume
from edgeseg.io.reading import read_image
from edgeseg.networks import EViTUNet
from edgeseg.settings import Settings

CPU = torch.device("cpu")


class Threshold(Runner):
    """Finds the pixels above 100 wherever they lie, so any misplaced slab or tile shows."""

    batch_size = 3

    def compute_logits(self, images):
        return images[:, None, ..., 0].astype(np.float32) - 100.5


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (17, 100), (75, 9), (61, 53)])
@pytest.mark.parametrize("flips", [False, True])
def test_tiles_and_flips_put_every_pixel_back(shape, flips):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    settings = Settings("picture", "Net", {"a": 9}, image_size=8, scale=0.5)
    mask = segment_image(RgbImage(pixels), EnsembleRunner([Threshold(), Threshold()], flips), settings)
    assert np.array_equal(mask, 9 * (pixels[..., 0] > 100))


def test_a_long_scan_takes_its_mask_and_one_slab():
    stored = np.random.default_rng(0).integers(2000, size=(64, 48, 2000), dtype=np.int16)
    scan = Volume(stored, np.diag([1, -1.2, 2, 1]), slope=0.5, intercept=-400)
    tracemalloc.start()
    mask = segment_image(scan, Threshold(), Settings("ct", "Net", {"a": 1}, 8, window=(0, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(mask, stored * 0.5 - 400 > 100.5)
    assert peak < 1.1 * mask.nbytes


@pytest.mark.parametrize("size", [(50, 31), (7, 9)])
def test_classes_are_the_argmax_of_the_resized_logits(size):
    logits = torch.randn(2, 5, 16, 16)
    logits[:, 2] = logits[:, 0] - 0.1
    assert torch.equal(resize_and_argmax(logits, size).long(), resize_logits(logits, size).argmax(1))


def test_logits_that_are_not_finite_give_no_mask():
    runner = TorchRunner(lambda x: x / 0, Settings("picture", "Net", {"a": 1}, 8), CPU)
    with pytest.raises(InputError, match="NaN"):
        runner.compute_classes(np.zeros((1, 8, 8, 3), np.uint8))


@torch.no_grad()
def test_folding_and_packing_keep_the_logits():
    torch.manual_seed(0)
    network, x = EViTUNet(1, 3, "s0", 96).eval(), torch.rand(2, 1, 96, 96)
    for name, value in network.state_dict().items():
        if name.endswith(("gamma", "running_var", "running_mean", "bn.bias", "attention_biases")):
            value.uniform_(0.5, 1) if "var" in name else value.uniform_(-0.5, 0.5)
    expected = network(x)
    fast = prepack_convolutions(fuse_batch_norms(network))
    assert sum(isinstance(module, nn.BatchNorm2d) for module in fast.modules()) == 4
    torch.testing.assert_close(fast(x), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(fast(x[1:]), expected[1:], rtol=0, atol=1e-5)


def test_the_fast_path_keeps_the_answer(run_and_data):
    run, data = run_and_data
    segmenter = Segmenter(run, device="cpu")
    settings = segmenter.settings
    eager = TorchRunner(
        load_weights(build_network(run, settings), run / "models" / "model.pt", settings), settings, CPU
    )
    images = [read_image(path, settings.kind) for path in sorted((data / "train" / "images").iterdir())]
    assert (
        np.mean([(segmenter.segment(image) == segment_image(image, eager, settings)).mean() for image in images])
        >= 0.999
    )


def test_flips_and_ensembles(skin_run, ct_run, image_dataset):
    pixels = read_image(next((image_dataset / "test" / "images").iterdir()), "picture").pixels
    flipping, weights = Segmenter(skin_run, flips=True), skin_run / "models" / "model.pt"
    assert (flipping(pixels[::-1]) == flipping(pixels)[::-1]).mean() >= 0.999
    assert np.array_equal(Segmenter(skin_run, [weights, weights])(pixels), Segmenter(skin_run)(pixels))
    with pytest.raises(InputError, match="left and right"):
        Segmenter(ct_run, flips=True)
