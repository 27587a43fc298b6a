"""Backend selection, on the CPU with mocks, and the real backends where there is a GPU."""

import pytest
import torch

from edgeseg.scan.backends import cuda_selection
from edgeseg.scan.backends.chunked import scan_chunked
from edgeseg.scan.backends.registry import load_backend
from edgeseg.scan.comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from edgeseg.scan.operator import selective_scan, use_backend

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def install_backends(monkeypatch):
    """Makes the given functions the only backends that are installed."""

    def install_backends(**backends):
        monkeypatch.setattr(cuda_selection, "_selected_backends", {})
        monkeypatch.setattr(cuda_selection, "find_spec", lambda library: library.removesuffix("_ssm") in backends)
        monkeypatch.setattr(cuda_selection, "load_backend", backends.get)

    return install_backends


def scan_with_wrong_output(*arguments):
    return scan_chunked(*arguments) * 1.001


def scan_with_wrong_gradient(u, W_x, W_dt, b_dt, A_log, D):
    return scan_chunked(u, W_x, W_dt, b_dt, 2 * A_log - A_log.detach(), D)


def scan_with_nan_gradient(u, W_x, W_dt, b_dt, A_log, D):
    return scan_chunked(u, W_x, W_dt, b_dt, A_log, D + (D - D).sqrt())


def scan_without_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")


def test_triton_is_preferred_and_checked_once_in_any_mode(install_backends, caplog):
    calls = []
    install_backends(triton=lambda *arguments: calls.append(1) or scan_chunked(*arguments), mamba=scan_chunked)
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert [cuda_selection.select_cuda_backend(CPU, 4, 1, 3) for _ in range(2)] == ["triton", "triton"]
    assert calls == [1] and not caplog.records
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "scan", [scan_with_wrong_output, scan_with_wrong_gradient, scan_with_nan_gradient, scan_without_compiler]
)
def test_a_faulty_kernel_is_dropped_with_a_warning(install_backends, caplog, scan):
    caplog.set_level("WARNING", "edgeseg")  # the command line, which other tests run, sets INFO
    install_backends(triton=scan)
    assert cuda_selection.select_cuda_backend(CPU, 4, 1, 3) == "chunked"
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "triton" in caplog.text


def test_mamba_is_selected_where_triton_is_unavailable(install_backends, mock_mamba_ssm):
    install_backends(mamba=load_backend("mamba"))
    assert cuda_selection.select_cuda_backend(CPU, 4, 1, 3) == "mamba"
    install_backends(mamba=load_backend("mamba"), triton=scan_chunked)
    assert cuda_selection.select_cuda_backend(CPU, 4, 1, 17) == "mamba"


@pytest.mark.parametrize("states, reason", [(3, "triton is not installed"), (17, "N=17")])
def test_a_skipped_backend_logs_the_reason(install_backends, caplog, states, reason):
    install_backends()
    caplog.set_level("INFO")
    assert cuda_selection.select_cuda_backend(CPU, 4, 1, states) == "chunked"
    assert reason in caplog.text and "mamba-ssm is not installed" in caplog.text


def test_out_of_memory_does_not_disable_a_backend(install_backends):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    install_backends(triton=raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        cuda_selection.select_cuda_backend(CPU, 4, 1, 3)
    assert not cuda_selection._selected_backends


def test_the_first_use_may_be_inside_compile(install_backends):
    install_backends(triton=scan_chunked)

    @torch.compile(backend="eager", fullgraph=True)
    def add_if_triton(x):
        return x + (cuda_selection.select_cuda_backend(x.device, 4, 1, 3) == "triton")

    assert add_if_triton(torch.zeros(1)).item() == 1


@needs_gpu
@pytest.mark.parametrize("backend, library", [("triton", "triton"), ("mamba", "mamba_ssm"), ("chunked", "torch")])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 16, 1, 16), (3, 37, 29, 19, 2, 5), (2, 256, 256, 16, 1, 16)])
def test_a_gpu_matches_the_cpu(backend, library, sizes):
    pytest.importorskip(library)
    arguments = generate_scan_arguments(*sizes)
    with use_backend(backend):
        found = compute_output_and_gradients(selective_scan, [x.cuda() for x in arguments])
    assert compute_max_error(found, compute_output_and_gradients(scan_chunked, arguments)) < 1e-4


@needs_gpu
def test_a_gpu_chooses_triton_and_can_capture_it():
    pytest.importorskip("triton")
    u, *weights = (x.cuda() for x in generate_scan_arguments(2, 32, 32, 64, 2, 16))
    assert cuda_selection.select_cuda_backend(u.device, 64, 2, 16) == "triton"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = selective_scan(u, *weights)
    u.neg_()
    graph.replay()
    assert torch.equal(y, selective_scan(u, *weights))
