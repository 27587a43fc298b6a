import numpy as np
import pytest
import torch

from edgeseg import Segmenter
from edgeseg.utils.cuda_graphs import EAGER_CALLS, MAX_GRAPHS, CudaGraphFunction


def fail_to_capture(x):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [fail_to_capture, lambda _: torch.zeros_like], ids=["fails", "is wrong"])
def test_an_invalid_graph_is_never_used(capture, caplog):
    graph_function, x = CudaGraphFunction(torch.exp), torch.ones(3)
    graph_function.capture = capture
    assert all(torch.equal(graph_function(x), x.exp()) for _ in range(EAGER_CALLS + 3))
    assert caplog.text.count("without a CUDA graph") == 1


def test_only_a_few_recurring_shapes_get_graphs(caplog):
    caplog.set_level("INFO")
    graph_function = CudaGraphFunction(torch.exp)
    graph_function.capture = lambda _: torch.exp
    for length in range(1, MAX_GRAPHS + 3):
        for _ in range(EAGER_CALLS + (length > 1)):
            graph_function(torch.ones(length))
    assert list(graph_function.graphs) == [(length,) for length in range(2, MAX_GRAPHS + 2)]
    assert f"({MAX_GRAPHS + 2},) runs without a CUDA graph" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_cpus_masks(image_dataset, caplog):
    cpu, gpu = (Segmenter("mambaulite_isic2017", device=device) for device in ("cpu", "cuda"))
    for path in sorted((image_dataset / "train" / "images").iterdir())[: EAGER_CALLS + 3]:
        assert np.mean(gpu(path) == cpu(path)) > 0.999
    assert "without a CUDA graph" not in caplog.text
